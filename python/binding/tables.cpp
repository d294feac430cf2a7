// The local kernels behind ferry_ep/tables.py and the backward passes.
#include "communicator.h"
#include "values.h"

namespace ferry::binding {
namespace {

constexpr auto kInput = Framework::Need::kAnyStrides;
constexpr auto kOutput = Framework::Need::kWritable;

}  // namespace

void Communicator::count_routing(nb::handle ids, nb::handle outputs, nb::handle block) {
  PendingOp call{0, stream()};
  const RoutingTables out(outputs);
  const ferry_routing_tables tables = read_or_raise("count_routing", [&] {
    return ferry_routing_tables{sizeof(ferry_routing_tables),
                                view(call, ids, "topk_idx", kInput),
                                view(call, out["per_expert"], "per_expert", kOutput),
                                view(call, out["per_rank"], "per_rank", kOutput),
                                view(call, out["to_ranks"], "to_ranks", kOutput),
                                view_if_given(call, out["per_block"], "per_block", kOutput),
                                integer<int32_t>(block, "block", 1)};
  });
  invoke([&] { return ferry_count_routing(handle_, &tables, call.stream); });
}

void Communicator::describe_plan(nb::handle plan, nb::handle counts, nb::handle outputs,
                                 nb::handle tokens_per_rank, nb::handle alignment) {
  PendingOp call{0, stream()};
  const PlanTables out(outputs);
  const auto output = [&](PlanTables::Field field) {
    return view_if_given(call, out[field], field.name, kOutput);
  };
  const ferry_plan_tables tables = read_or_raise("describe_plan", [&] {
    // borrow_plan needs the framework, which the call learns from its first tensor.
    const ferry_tensor first = view(call, counts, "counts", kInput);
    return ferry_plan_tables{sizeof(ferry_plan_tables),
                             borrow_plan(call, plan),
                             first,
                             output("tokens"),
                             output("sources"),
                             output("slot_rows"),
                             output("row_tokens"),
                             output("runs"),
                             output("source_ends"),
                             output("expert_ends"),
                             output("totals"),
                             integer<int32_t>(tokens_per_rank, "tokens_per_rank", 0),
                             integer<int32_t>(alignment, "alignment", 1)};
  });
  invoke([&] { return ferry_describe_plan(handle_, &tables, call.stream); });
}

void Communicator::keep_own_slots(nb::handle plan, nb::handle values, nb::handle ids,
                                  nb::handle out) {
  PendingOp call{0, stream()};
  const auto args = read_or_raise("keep_own_slots", [&] {
    struct Args {
      ferry_tensor values, ids, out;
      const ferry_plan* plan;
    };
    return Args{view(call, values, "values", kInput), view_if_given(call, ids, "topk_idx", kInput),
                view(call, out, "out", kOutput), borrow_plan(call, plan)};
  });
  invoke([&] {
    return ferry_keep_own_slots(handle_, args.plan, &args.values, &args.ids, &args.out,
                                call.stream);
  });
}

void Communicator::list_routes(nb::handle routing, nb::handle num_experts, nb::handle ids,
                               nb::handle weights) {
  PendingOp call{0, stream()};
  const DenseRouting given(routing);
  const auto input = [&](DenseRouting::Field field) {
    return view_if_given(call, given[field], field.name, kInput);
  };
  const ferry_route_lists lists = read_or_raise("list_routes", [&] {
    return ferry_route_lists{sizeof(ferry_route_lists),
                             input("routing_map"),
                             input("topk_idx"),
                             input("probs"),
                             input("topk_weights"),
                             view(call, ids, "ids", kOutput),
                             view_if_given(call, weights, "weights", kOutput),
                             integer<int32_t>(num_experts, "num_experts", 1)};
  });
  invoke([&] { return ferry_list_routes(handle_, &lists, call.stream); });
}

void Communicator::spread_routes(nb::handle ids, nb::handle values, nb::handle out) {
  PendingOp call{0, stream()};
  const auto args = read_or_raise("spread_routes", [&] {
    struct Args {
      ferry_tensor ids, values, out;
    };
    return Args{view(call, ids, "topk_idx", kInput), view(call, values, "values", kInput),
                view(call, out, "out", kOutput)};
  });
  invoke([&] {
    return ferry_spread_routes(handle_, &args.ids, &args.values, &args.out, call.stream);
  });
}

void Communicator::map_arrivals(nb::handle plan, nb::handle counts, nb::handle padded_counts,
                                nb::handle arrivals, nb::handle map) {
  PendingOp call{0, stream()};
  const ferry_arrival_map tables = read_or_raise("map_arrivals", [&] {
    const ferry_tensor first = view(call, counts, "counts", kInput);
    return ferry_arrival_map{sizeof(ferry_arrival_map),
                             borrow_plan(call, plan),
                             first,
                             view(call, padded_counts, "padded_counts", kOutput),
                             view(call, arrivals, "arrivals", kOutput),
                             view(call, map, "map", kOutput)};
  });
  invoke([&] { return ferry_map_arrivals(handle_, &tables, call.stream); });
}

void Communicator::gather_slots(nb::handle plan, nb::handle x, nb::handle tokens,
                                nb::handle slot_rows, nb::handle fillers, nb::handle out,
                                nb::handle tokens_per_rank) {
  PendingOp call{0, stream()};
  const ferry_slot_gather args = read_or_raise("gather_slots", [&] {
    const ferry_tensor first = view(call, x, "x");
    return ferry_slot_gather{sizeof(ferry_slot_gather),
                             borrow_plan(call, plan),
                             first,
                             view(call, tokens, "tokens", kInput),
                             view(call, slot_rows, "slot_rows", kInput),
                             view(call, fillers, "fillers"),
                             view(call, out, "out", kOutput),
                             integer<int32_t>(tokens_per_rank, "tokens_per_rank", 1)};
  });
  invoke([&] { return ferry_gather_slots(handle_, &args, call.stream); });
}

void Communicator::copy_rows(nb::handle plan, nb::handle x, nb::handle out) {
  PendingOp call{0, stream()};
  const auto args = read_or_raise("copy_rows", [&] {
    struct Args {
      ferry_tensor x, out;
      const ferry_plan* plan;
    };
    return Args{view(call, x, "x"), view(call, out, "out", kOutput), borrow_plan(call, plan)};
  });
  invoke([&] { return ferry_copy_rows(handle_, args.plan, &args.x, &args.out, call.stream); });
}

void Communicator::masked_ranks(nb::handle out) {
  PendingOp call{0, stream()};
  const ferry_tensor tensor =
      read_or_raise("masked_ranks", [&] { return view(call, out, "out", kOutput); });
  invoke([&] { return ferry_masked_ranks(handle_, &tensor, call.stream); });
}

void Communicator::to_int8(nb::handle x, nb::handle counts, nb::handle scales, nb::handle out) {
  PendingOp call{0, stream()};
  const auto args = read_or_raise("to_int8", [&] {
    struct Args {
      ferry_tensor x, counts, scales, out;
    };
    return Args{view(call, x, "x"), view(call, counts, "counts", kInput),
                view(call, scales, "scales", kInput), view(call, out, "out", kOutput)};
  });
  invoke([&] {
    return ferry_to_int8(handle_, &args.x, &args.counts, &args.scales, &args.out, call.stream);
  });
}

void Communicator::weigh_rows(nb::handle plan, nb::handle counts, nb::handle x, nb::handle weights,
                              nb::handle others, nb::handle dots) {
  PendingOp call{0, stream()};
  const ferry_weighing args = read_or_raise("weigh_rows", [&] {
    const ferry_tensor first = view(call, counts, "counts", kInput);
    return ferry_weighing{sizeof(ferry_weighing),
                          borrow_plan(call, plan),
                          first,
                          view(call, x, "x", kOutput),
                          view(call, weights, "weights"),
                          view_if_given(call, others, "others"),
                          view_if_given(call, dots, "dots", kOutput)};
  });
  invoke([&] { return ferry_weigh_rows(handle_, &args, call.stream); });
}

void Communicator::zero_unused_rows(nb::handle plan, nb::handle counts, nb::handle x,
                                    bool swizzled) {
  PendingOp call{0, stream()};
  const auto args = read_or_raise("zero_unused_rows", [&] {
    struct Args {
      ferry_tensor counts, x;
      const ferry_plan* plan;
    };
    return Args{view(call, counts, "counts", kInput), view(call, x, "x", kOutput),
                borrow_plan(call, plan)};
  });
  invoke([&] {
    const auto zero = swizzled ? ferry_zero_unused_swizzled : ferry_zero_unused_rows;
    return zero(handle_, args.plan, &args.counts, &args.x, call.stream);
  });
}

}  // namespace ferry::binding
