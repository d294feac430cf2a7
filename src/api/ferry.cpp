// The functions of ferry.h. Each locks the communicator, checks the structs' sizes, calls the
// engine, and turns exceptions into statuses.
#include "ferry/ferry.h"

#include <algorithm>

#include "api/handle.h"
#include "engine/bootstrap/paths.h"
#include "engine/ops/arguments.h"
#include "engine/ops/fault_text.h"

namespace {

using ferry::Communicator;
using ferry::Error;
using ferry::require;
using ferry::api::Exclusive;
using ferry::api::fill;
using ferry::api::guarded;
using ferry::api::last_error;
using ferry::api::present;
using ferry::api::read_or_refuse;
using ferry::api::sized;
using ferry::api::with_open;

// The released sizes of the structs that have grown since. A program that was built against the
// released header passes these.
constexpr size_t kReleasedInfoBytes = offsetof(ferry_info, position);
constexpr size_t kReleasedNetworkBytes = offsetof(ferry_network, messages_put);
constexpr size_t released_bytes(const ferry_dispatch_args* /*args*/) {
  return offsetof(ferry_dispatch_args, no_drops);
}
constexpr size_t released_bytes(const ferry_combine_args* /*args*/) {
  return offsetof(ferry_combine_args, num_sms);
}

// Copies the arguments, with zero, the default, for the fields that the caller's header lacks.
template <class Args>
Args read_args(const Args* given) {
  const size_t size = sized(given, "args", released_bytes(given)).size;
  Args args{};
  std::memcpy(&args, given, std::min(size, sizeof args));
  return args;
}

ferry_config read_config(const ferry_config* given) {
  const size_t size = sized(given, "config", offsetof(ferry_config, staging_bytes)).size;
  ferry_config config{};
  std::memcpy(&config, given, std::min(size, sizeof config));
  return config;
}

// Like `with_open`, for the calls by which the caller fails an operation for its own `reason`.
template <class Body>
ferry_status with_caller_error(ferry_comm* comm, const char* name, int32_t op, const char* reason,
                               Body body) noexcept {
  const bool known = op == FERRY_OP_DISPATCH || op == FERRY_OP_COMBINE;
  return with_open(comm, known ? ferry::op_name(op) : name, [&](Communicator& ep) {
    require(known, "op is ", op, ", but must be FERRY_OP_DISPATCH or FERRY_OP_COMBINE");
    body(ep.sequencer(), Error(FERRY_ERROR_USAGE, &present(reason, "reason")));
  });
}

}  // namespace

const char* ferry_version() { return FERRY_VERSION; }

int ferry_has_cuda() { return Communicator::has_cuda() ? 1 : 0; }

const char* ferry_last_error() { return last_error.c_str(); }

ferry_status ferry_memory_needed(const ferry_config* config, ferry_memory* memory) {
  return guarded("memory_needed", [&] {
    fill(sized(memory, "memory"),
         Communicator::memory_needed(ferry::Settings::of(read_config(config))));
  });
}

ferry_status ferry_link_memory_needed(const ferry_config* config, int32_t nodes, int64_t* bytes) {
  return guarded("memory_needed", [&] {
    present(bytes, "bytes") =
        Communicator::link_memory_needed(ferry::Settings::of(read_config(config)), nodes);
  });
}

ferry_status ferry_window_needed(const ferry_config* config, int64_t tokens, int64_t row_bytes,
                                 int32_t topk, int64_t* window_bytes) {
  return guarded("window_needed", [&] {
    present(window_bytes, "window_bytes") =
        ferry::Settings::of(read_config(config)).window_needed(tokens, row_bytes, topk);
  });
}

ferry_status ferry_plan_bytes(const ferry_plan* plan, int64_t* sent, int64_t* received) {
  return guarded("plan_bytes", [&] {
    const int64_t physical_experts = int64_t{present(plan, "plan").ranks} * plan->experts_per_rank;
    require(plan->ranks >= 1 && physical_experts >= 1 &&
                physical_experts <= ferry::kMaxPhysicalExperts && plan->topk >= 0 &&
                plan->topk <= ferry::kMaxTopk && plan->tokens >= 0 &&
                plan->tokens <= ferry::kMaxTokens && plan->arrivals >= 0 &&
                plan->arrivals <= ferry::kMaxRows,
            "the plan's dimensions are outside Ferry's limits");
    present(sent, "sent") = ferry::tables_of(*plan).sent_bytes();
    present(received, "received") = ferry::tables_of(*plan).received_bytes();
  });
}

ferry_status ferry_create(const ferry_config* config, ferry_comm** comm) {
  return guarded("create", [&] {
    present(comm, "comm") = nullptr;
    auto handle = std::make_unique<ferry_comm>();
    handle->open = std::make_unique<Communicator>(read_config(config));
    handle->heap = handle->open->heap();
    *comm = handle.release();
  });
}

ferry_status ferry_close(ferry_comm* comm) {
  return guarded("close", [&] {
    // A forked child shares the window, but must not leave the group in its parent's name.
    if (present(comm, "the communicator").forks != ferry::forks_so_far()) return;
    const Exclusive call(*comm);
    if (const auto closing = std::move(comm->open)) closing->close();
  });
}

ferry_status ferry_sleep(ferry_comm* comm, ferry_stream stream) {
  return with_open(comm, "sleep", [&](Communicator& ep) { ep.sleeper().sleep(stream); });
}

ferry_status ferry_wake(ferry_comm* comm, ferry_stream stream) {
  return with_open(comm, "wake", [&](Communicator& ep) { ep.sleeper().wake(stream); });
}

void ferry_destroy(ferry_comm* comm) {
  if (comm == nullptr || comm->forks != ferry::forks_so_far()) return;
  const std::unique_ptr<ferry_comm> owned(comm);
  ferry_close(comm);
}

ferry_status ferry_get_info(ferry_comm* comm, ferry_info* info) {
  return with_open(comm, "info", [&](Communicator& ep) {
    fill(sized(info, "info", kReleasedInfoBytes), ep.info());
  });
}

ferry_status ferry_get_path(ferry_comm* comm, int32_t rank, ferry_path* path) {
  return with_open(comm, "paths", [&](Communicator& ep) {
    fill(sized(path, "path"), ferry::path_to(ep.node(), rank));
  });
}

ferry_status ferry_get_network(ferry_comm* comm, ferry_network* network) {
  return with_open(comm, "network", [&](Communicator& ep) {
    const ferry::Network* own = ep.node().network();
    fill(sized(network, "network", kReleasedNetworkBytes),
         own != nullptr ? own->describe() : ferry_network{});
  });
}

ferry_status ferry_dispatch(ferry_comm* comm, const ferry_dispatch_args* args, ferry_stream stream,
                            ferry_dispatch_result* result) {
  return with_open(comm, "dispatch", [&](Communicator& ep) {
    const auto given = read_or_refuse(ep, FERRY_OP_DISPATCH, stream, [&] {
      sized(result, "result");
      return read_args(args);
    });
    fill(*result, ep.dispatcher().dispatch(given, stream));
  });
}

ferry_status ferry_dispatch_send(ferry_comm* comm, const ferry_dispatch_args* args,
                                 ferry_stream stream, ferry_ticket* ticket) {
  return with_open(comm, "dispatch", [&](Communicator& ep) {
    const auto given = read_or_refuse(ep, FERRY_OP_DISPATCH, stream, [&] {
      present(ticket, "ticket");
      return read_args(args);
    });
    *ticket = ep.dispatcher().send(given, stream);
  });
}

ferry_status ferry_dispatch_reads_late(ferry_comm* comm, const ferry_dispatch_args* args,
                                       int* reads) {
  return with_open(comm, "dispatch", [&](Communicator& ep) {
    present(reads, "reads") = ep.dispatcher().reads_late(read_args(args)) ? 1 : 0;
  });
}

ferry_status ferry_dispatch_receive(ferry_comm* comm, ferry_ticket ticket, ferry_stream stream,
                                    ferry_dispatch_result* result) {
  return with_open(comm, "dispatch", [&](Communicator& ep) {
    ferry_dispatch_result& to = sized(result, "result");
    fill(to, ep.dispatcher().receive(ticket, stream));
  });
}

ferry_status ferry_dispatch_reserve(ferry_comm* comm, ferry_ticket ticket, ferry_stream stream,
                                    ferry_dispatch_result* result) {
  return with_open(comm, "reserve", [&](Communicator& ep) {
    ferry_dispatch_result& to = sized(result, "result");
    fill(to, ep.dispatcher().reserve(ticket, stream));
  });
}

ferry_status ferry_combine(ferry_comm* comm, const ferry_combine_args* args, ferry_stream stream,
                           ferry_combine_result* result) {
  return with_open(comm, "combine", [&](Communicator& ep) {
    const auto given = read_or_refuse(ep, FERRY_OP_COMBINE, stream, [&] {
      sized(result, "result");
      return read_args(args);
    });
    ep.combiner().combine(given, stream, *result);
  });
}

ferry_status ferry_combine_send(ferry_comm* comm, const ferry_combine_args* args,
                                ferry_stream stream, ferry_ticket* ticket) {
  return with_open(comm, "combine", [&](Communicator& ep) {
    const auto given = read_or_refuse(ep, FERRY_OP_COMBINE, stream, [&] {
      present(ticket, "ticket");
      return read_args(args);
    });
    *ticket = ep.combiner().send(given, stream);
  });
}

ferry_status ferry_combine_receive(ferry_comm* comm, ferry_ticket ticket, int keep_input,
                                   ferry_stream stream, ferry_combine_result* result) {
  return with_open(comm, "combine", [&](Communicator& ep) {
    ep.combiner().receive(ticket, keep_input != 0, stream, sized(result, "result"));
  });
}

ferry_status ferry_combine_release(ferry_comm* comm, ferry_ticket ticket, ferry_stream stream) {
  return with_open(comm, "combine",
                   [&](Communicator& ep) { ep.combiner().release(ticket, stream); });
}

ferry_status ferry_experts(ferry_comm* comm, const ferry_experts_args* args, ferry_stream stream,
                           ferry_experts_result* result) {
  return with_open(comm, "experts", [&](Communicator& ep) {
    const auto given = read_or_refuse(ep, FERRY_OP_DISPATCH, stream, [&] {
      if (sized(args, "args").keep != 0) sized(result, "result");
      return *args;
    });
    const ferry_experts_result kept = ferry::run_experts(ep.layer_parts(), given, stream);
    if (given.keep != 0) fill(*result, kept);
  });
}

ferry_status ferry_experts_backward(ferry_comm* comm, const ferry_experts_backward_args* args,
                                    ferry_stream stream) {
  return with_open(comm, "experts_backward", [&](Communicator& ep) {
    const auto given =
        read_or_refuse(ep, FERRY_OP_DISPATCH, stream, [&] { return sized(args, "args"); });
    ferry::run_experts_backward(ep.layer_parts(), given, stream);
  });
}

ferry_status ferry_count_routing(ferry_comm* comm, const ferry_routing_tables* tables,
                                 ferry_stream stream) {
  return with_open(comm, "count_routing", [&](Communicator& ep) {
    ep.local_ops().count_routing(sized(tables, "tables"), stream);
  });
}

ferry_status ferry_describe_plan(ferry_comm* comm, const ferry_plan_tables* tables,
                                 ferry_stream stream) {
  return with_open(comm, "describe_plan", [&](Communicator& ep) {
    ep.local_ops().describe_plan(sized(tables, "tables"), stream);
  });
}

ferry_status ferry_keep_own_slots(ferry_comm* comm, const ferry_plan* plan,
                                  const ferry_tensor* values, const ferry_tensor* topk_idx,
                                  const ferry_tensor* out, ferry_stream stream) {
  return with_open(comm, "keep_own_slots", [&](Communicator& ep) {
    ep.local_ops().keep_own_slots(present(plan, "plan"), present(values, "values"),
                                  topk_idx != nullptr ? *topk_idx : ferry_tensor{},
                                  present(out, "out"), stream);
  });
}

ferry_status ferry_list_routes(ferry_comm* comm, const ferry_route_lists* lists,
                               ferry_stream stream) {
  return with_open(comm, "list_routes", [&](Communicator& ep) {
    ep.local_ops().list_routes(sized(lists, "lists"), stream);
  });
}

ferry_status ferry_spread_routes(ferry_comm* comm, const ferry_tensor* topk_idx,
                                 const ferry_tensor* values, const ferry_tensor* out,
                                 ferry_stream stream) {
  return with_open(comm, "spread_routes", [&](Communicator& ep) {
    ep.local_ops().spread_routes(present(topk_idx, "topk_idx"), present(values, "values"),
                                 present(out, "out"), stream);
  });
}

ferry_status ferry_map_arrivals(ferry_comm* comm, const ferry_arrival_map* tables,
                                ferry_stream stream) {
  return with_open(comm, "map_arrivals", [&](Communicator& ep) {
    ep.local_ops().map_arrivals(sized(tables, "tables"), stream);
  });
}

ferry_status ferry_gather_slots(ferry_comm* comm, const ferry_slot_gather* args,
                                ferry_stream stream) {
  return with_open(comm, "gather_slots", [&](Communicator& ep) {
    // The last launch may be the dispatch that fills in the plan, and may be on another stream.
    ep.sequencer().wait_for_last_launch(stream);
    ep.local_ops().gather_slots(sized(args, "args"), stream);
  });
}

ferry_status ferry_copy_rows(ferry_comm* comm, const ferry_plan* plan, const ferry_tensor* x,
                             const ferry_tensor* out, ferry_stream stream) {
  return with_open(comm, "copy_rows", [&](Communicator& ep) {
    // The last launch may be the dispatch that fills in the plan, and may be on another stream.
    ep.sequencer().wait_for_last_launch(stream);
    ep.local_ops().copy_rows(present(plan, "plan"), present(x, "x"), present(out, "out"), stream);
  });
}

ferry_status ferry_to_int8(ferry_comm* comm, const ferry_tensor* x, const ferry_tensor* counts,
                           const ferry_tensor* scales, const ferry_tensor* out,
                           ferry_stream stream) {
  return with_open(comm, "to_int8", [&](Communicator& ep) {
    ep.local_ops().to_int8(present(x, "x"), present(counts, "counts"), present(scales, "scales"),
                           present(out, "out"), stream);
  });
}

ferry_status ferry_weigh_rows(ferry_comm* comm, const ferry_weighing* args, ferry_stream stream) {
  return with_open(comm, "weigh_rows", [&](Communicator& ep) {
    ep.local_ops().weigh_rows(sized(args, "args"), stream);
  });
}

ferry_status ferry_zero_unused_rows(ferry_comm* comm, const ferry_plan* plan,
                                    const ferry_tensor* counts, const ferry_tensor* x,
                                    ferry_stream stream) {
  return with_open(comm, "zero_unused_rows", [&](Communicator& ep) {
    ep.local_ops().zero_unused_rows(present(plan, "plan"), present(counts, "counts"),
                                    present(x, "x"), stream);
  });
}

ferry_status ferry_zero_unused_swizzled(ferry_comm* comm, const ferry_plan* plan,
                                        const ferry_tensor* counts, const ferry_tensor* scales,
                                        ferry_stream stream) {
  return with_open(comm, "zero_unused_swizzled", [&](Communicator& ep) {
    ep.local_ops().zero_unused_swizzled(present(plan, "plan"), present(counts, "counts"),
                                        present(scales, "scales"), stream);
  });
}

ferry_status ferry_refuse(ferry_comm* comm, int32_t op, int host_waits, const char* reason,
                          ferry_stream stream) {
  return with_caller_error(comm, "refuse", op, reason, [&](auto& sequencer, const Error& error) {
    sequencer.refuse(op, host_waits != 0, error, stream);
  });
}

ferry_status ferry_abandon(ferry_comm* comm, int32_t op, ferry_ticket ticket, const char* reason,
                           ferry_stream stream) {
  return with_caller_error(comm, "abandon", op, reason, [&](auto& sequencer, const Error& error) {
    sequencer.abandon(op, error, ticket, stream);
  });
}

ferry_status ferry_recover(ferry_comm* comm, int64_t at, ferry_stream stream, int64_t* resume_at) {
  return with_open(comm, "recover", [&](Communicator& ep) {
    int64_t& result = present(resume_at, "resume_at");
    result = ep.sequencer().recover(at, stream);
  });
}

ferry_status ferry_check(ferry_comm* comm, ferry_stream stream) {
  return with_open(comm, "check", [&](Communicator& ep) { ep.sequencer().check(stream); });
}

ferry_status ferry_lost_ranks(ferry_comm* comm, uint8_t* lost) {
  return with_open(comm, "lost_ranks", [&](Communicator& ep) {
    const ferry::StatusPages& all = ep.node().status_pages();
    present(lost, "lost");
    for (int rank = 0; rank < ep.node().settings().ranks; ++rank) {
      lost[rank] = all.of(ep.node().rank()).lost.has(rank) || all.of(rank).closed ? 1 : 0;
    }
  });
}

ferry_status ferry_mask(ferry_comm* comm, int32_t rank, ferry_stream stream) {
  return with_open(comm, "mask", [&](Communicator& ep) { ep.masking().mask(rank, stream); });
}

ferry_status ferry_unmask(ferry_comm* comm, const int32_t* ranks, int32_t count,
                          ferry_stream stream) {
  return with_open(comm, "unmask", [&](Communicator& ep) {
    require(count >= 0, "count is ", count, ", but must be 0 or more");
    if (count > 0) present(ranks, "ranks");
    ep.masking().unmask({ranks, static_cast<size_t>(count)}, stream);
  });
}

ferry_status ferry_masked_ranks(ferry_comm* comm, const ferry_tensor* out, ferry_stream stream) {
  return with_open(comm, "masked_ranks",
                   [&](Communicator& ep) { ep.masking().query(present(out, "out"), stream); });
}

ferry_status ferry_block_alloc(ferry_comm* comm, size_t bytes, ferry_stream stream,
                               ferry_block** block) {
  return with_open(comm, "empty", [&](Communicator& ep) {
    present(block, "block") = nullptr;
    ep.sequencer().suspend_heap_if_stuck();
    const auto wanted = static_cast<int64_t>(std::min<size_t>(bytes, INT64_MAX));
    if (auto piece = ep.heap()->allocate(wanted, stream)) {
      *block = std::make_unique<ferry_block>(ferry_block{std::move(piece)}).release();
    }
  });
}

void* ferry_block_data(const ferry_block* block) {
  return block != nullptr ? block->block->data() : nullptr;
}

void ferry_block_free(ferry_block* block) { const std::unique_ptr<ferry_block> owned(block); }

ferry_status ferry_record_stream(ferry_comm* comm, const void* address, ferry_stream stream) {
  return guarded("record_stream", [&] {
    if (const auto heap = present(comm, "the communicator").heap.lock()) {
      heap->record_stream(address, stream);
    }
  });
}

int ferry_in_heap(ferry_comm* comm, const void* address) {
  const auto heap = comm != nullptr ? comm->heap.lock() : nullptr;
  return heap && heap->offset_of(address, 1) >= 0 ? 1 : 0;
}

ferry_status ferry_set_placement(ferry_comm* comm, const int32_t* table, int32_t experts_per_rank,
                                 ferry_stream stream) {
  return with_open(comm, "set_placement", [&](Communicator& ep) {
    ep.set_placement(table, experts_per_rank, /*partial=*/false, stream);
  });
}

ferry_status ferry_set_partial_placement(ferry_comm* comm, const int32_t* table,
                                         int32_t experts_per_rank, ferry_stream stream) {
  return with_open(comm, "set_placement", [&](Communicator& ep) {
    ep.set_placement(table, experts_per_rank, /*partial=*/true, stream);
  });
}

ferry_status ferry_expert_load(ferry_comm* comm, int64_t* load, int reset, ferry_stream stream) {
  return with_open(comm, "expert_load", [&](Communicator& ep) {
    ep.expert_load(&present(load, "load"), reset != 0, stream);
  });
}

ferry_status ferry_link_bytes(ferry_comm* comm, int64_t* written, int64_t* read,
                              ferry_stream stream) {
  return with_open(comm, "link_bytes", [&](Communicator& ep) {
    ep.link_bytes(&present(written, "written"), &present(read, "read"), stream);
  });
}
