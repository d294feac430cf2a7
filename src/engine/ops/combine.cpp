// A whole combine runs the send and receive phases together, and each half runs one of them. If the
// input is in the heap, peers read it where it lies (zero-copy), and a release phase then waits
// until they have. If the call has signals, a launch that waits for them comes first.
#include "engine/ops/combine.h"

#include "core/tensor.h"
#include "engine/ops/arguments.h"
#include "engine/ops/schedule.h"
#include "engine/ops/signals.h"

namespace ferry {
namespace {

bool is_zero_copy(const CombineCall& call) { return call.header.zero_copy.offset >= 0; }

}  // namespace

void Combiner::combine(const ferry_combine_args& args, ferry_stream stream,
                       ferry_combine_result& result, LayerCombine layer) {
  std::unique_ptr<ferry_block> block;
  PendingOp& pending = begin(args, stream, &block);
  pending.call.follows_gemm = layer.follows_gemm;
  pending.new_plan = layer.new_plan;
  launch(pending, kSend | kReceive | (is_zero_copy(pending.call) ? kRelease : 0U), stream);
  sequencer_.retire(pending.ticket);
  result.out = pending.out;
  result.out_block = block.release();
}

ferry_ticket Combiner::send(const ferry_combine_args& args, ferry_stream stream) {
  PendingOp& pending = begin(args, stream, nullptr);
  launch(pending, kSend, stream);
  if (pending.call.snapshot.data != nullptr) pending.call.x = pending.call.snapshot;
  if (pending.may_finish_early) {
    pending.call.receives = CombineCall::kIfInRounds;
    launch(pending, kReceive, stream);
    pending.call.receives = CombineCall::kUnlessReceived;
    pending.received = false;
  }
  return pending.ticket;
}

void Combiner::receive(ferry_ticket ticket, bool keep_input, ferry_stream stream,
                       ferry_combine_result& result) {
  sequencer_.require_in_flight(ticket, FERRY_OP_COMBINE);
  PendingOp& pending = pending_.at(sequencer_.index(ticket));
  require(!pending.received, "this combine has been received already");
  std::unique_ptr<ferry_block> block;
  try {
    block = allocate(pending, stream);
  } catch (const Error& error) {
    sequencer_.abandon(FERRY_OP_COMBINE, error, ticket, stream);
  }
  launch(pending, kReceive | (is_zero_copy(pending.call) && !keep_input ? kRelease : 0U), stream);
  // With `keep_input` the operation stays in flight even if this rank's input is not zero-copy,
  // because the operations in flight must be the same on every rank.
  keep_input ? sequencer_.count_finished(ticket) : sequencer_.retire(ticket);
  result.out = pending.out;
  result.out_block = block.release();
}

void Combiner::release(ferry_ticket ticket, ferry_stream stream) {
  if (!sequencer_.in_flight(ticket, FERRY_OP_COMBINE)) return;
  const PendingOp& pending = pending_.at(sequencer_.index(ticket));
  require(pending.received, "this combine has not been received yet");
  if (is_zero_copy(pending.call)) {
    heap_.record_stream(pending.call.x.data, stream);
    sequencer_.run({FERRY_OP_COMBINE, ticket, kRelease, 1, stream}, ControlCall{});
  }
  sequencer_.retire(ticket);
}

ferry_ticket Combiner::open(const ferry_combine_args& args, ferry_stream stream) {
  const PendingOp& pending = begin(args, stream, nullptr);
  record_uses(pending, stream);
  return pending.ticket;
}

// Each part is an operation of its own on the device. They share the ticket, so that the hosts
// count the same calls whether or not they have launched slices.
void Combiner::launch_part(ferry_ticket ticket, const Part& part, ferry_stream stream) {
  OverlappedCombineCall call{pending_.at(sequencer_.index(ticket)).call, part.when, part.leads};
  if (sequencer_.synchronous() && !call.runs(sequencer_.context().control().state.overlap)) return;
  const int size = dtype_bytes(call.dtype);
  const int skipped = part.columns.begin * size;
  for (CombineCall::Rows* rows : {&call.x, &call.bias[0], &call.bias[1], &call.out}) {
    if (rows->data != nullptr) rows->data += skipped;
  }
  if (is_zero_copy(call)) call.header.zero_copy.offset += skipped;
  call.row_bytes = part.columns.count * size;
  call.header.shape.field[Shape::kHidden] = part.columns.count;
  call.header.channels = std::min(part.sms, kMaxChannels);
  call.missed = 0;
  sequencer_.run({.op = FERRY_OP_COMBINE,
                  .ticket = ticket,
                  .phases = kSend | kReceive | (is_zero_copy(call) ? kRelease : 0U),
                  .ctas = static_cast<int>(call.header.channels),
                  .stream = stream,
                  .host_waits = sequencer_.synchronous(),
                  .within_layer = true},
                 call);
}

// Checks the arguments and takes a ticket. It allocates the output too, if `block` is given.
Combiner::PendingOp& Combiner::begin(const ferry_combine_args& args, ferry_stream stream,
                                     std::unique_ptr<ferry_block>* block) {
  if (args.plan != nullptr) sequencer_.call_tracker().begin_combine(args.plan->sent);
  const ferry_ticket ticket = sequencer_.next_ticket();
  PendingOp& pending = pending_.at(sequencer_.index(ticket));
  try {
    pending = {.ticket = ticket,
               .call = combine_call(args, node_),
               .ctas = node_.cta_budget().for_call(args.plan->layout, args.num_sms),
               .out = args.out,
               .allocator = args.allocator,
               .waited = waits_of(args.waited, node_),
               .outside_heap = args.outside_heap != 0};
    CombineCall& call = pending.call;
    call.header.channels = pending.ctas.large;
    executor_.require_scratch(sequencer_.context(), call);
    call.header.host_waits = sequencer_.synchronous() ? 1 : 0;
    HeapRows& zero_copy = call.header.zero_copy;
    if (args.snapshot != 0 && block == nullptr) {
      prepare_snapshot(pending, *args.plan);
    } else if (zero_copy.rows > 0 && zero_copy.pitch <= INT32_MAX && !call.verify &&
               call.columns == 0 && !sequencer_.context().masks) {
      // A row that is read where it lies has nothing after it. And under masks, the ranks may not
      // agree on where that is.
      zero_copy.offset = heap_.offset_for_peers(
          call.x.data, (zero_copy.rows - 1) * zero_copy.pitch + call.row_bytes);
    }
    prepare_signals(pending, args);
    if (block != nullptr) *block = allocate(pending, stream);
  } catch (const Error& error) {
    sequencer_.refuse(FERRY_OP_COMBINE, false, error, stream);
  }
  return pending;
}

// Small batches' rows leave x in the send phase anyway. Only the rules can show the host that all
// the batches are small, and between nodes not even they can show that the rows will fit. They
// seldom fail to, and a snapshot is as large as x. So where the send half has all that it takes, it
// finishes such a combine itself.
void Combiner::prepare_snapshot(PendingOp& pending, const ferry_plan& plan) const {
  CombineCall& call = pending.call;
  const bool internode = sequencer_.context().internode();
  const bool all_small = plan.rules.max_tokens > 0 && plan.rules.max_tokens <= call.small_tokens;
  call.reads_early = internode || all_small;
  pending.may_finish_early =
      internode && all_small && pending.out.ndim != 0 && call.biases == 0 && call.columns == 0;
  if ((!internode && all_small) || pending.may_finish_early) return;
  ferry_tensor rows = dense(call.dtype, {plan.rows, call.row_bytes / dtype_bytes(call.dtype)});
  call.snapshot = {allocate_output(pending.allocator, FERRY_OUTPUT_SNAPSHOT, rows), call.row_bytes};
}

// Rows can leave block by block only where the send phase pushes them to their owners, and nothing
// else reads them there. On every other path, the combine starts when all the signals have come.
void Combiner::prepare_signals(PendingOp& pending, const ferry_combine_args& args) const {
  pending.signals = signals_of(args);
  if (pending.signals.threshold == 0) [[likely]]
    return;
  CombineCall& call = pending.call;
  Context context = sequencer_.context();
  pending.by_blocks = !context.internode() && call.plan.tokens <= call.small_tokens &&
                      call.snapshot.data == nullptr;
  // Peers could begin to read rows in place only after the last signal.
  if (pending.by_blocks) call.header.zero_copy.offset = -1;
  pending.signal_ctas = args.signal_sms == 0
                            ? pending.ctas.small
                            : node_.cta_budget().for_call(call.plan.layout, args.signal_sms).small;
  context.phases = pending.by_blocks ? kSend : 0U;
  executor_.require_scratch(context, SignalledCall{call, pending.signals});
}

std::unique_ptr<ferry_block> Combiner::allocate(PendingOp& pending, ferry_stream stream) {
  if (pending.out.ndim != 0) return nullptr;
  CombineCall& call = pending.call;
  pending.out = dense(call.dtype, {call.plan.tokens, call.row_bytes / dtype_bytes(call.dtype)});
  std::unique_ptr<ferry_block> block;
  if (!pending.outside_heap && spares_page_faults(*node_.device(), pending.out)) {
    block = allocate_in_heap(heap_, pending.out, stream);
  }
  if (!block) allocate_output(pending.allocator, FERRY_OUTPUT_X, pending.out);
  call.out = {static_cast<std::byte*>(pending.out.data), call.row_bytes};
  return block;
}

void Combiner::launch(PendingOp& pending, uint32_t phases, ferry_stream stream) {
  CombineCall& call = pending.call;
  const bool receiving = (phases & kReceive) != 0;
  const bool small = call.plan.tokens <= call.small_tokens;
  const bool moves = call.snapshot.data != nullptr ||
                     (sequencer_.context().internode() ? small : call.pushes(call.header));
  // A send phase that moves no rows has only the header to write.
  const int ctas = !receiving && !moves ? 1 : small ? pending.ctas.small : pending.ctas.large;
  // On one node, only the general schedule takes snapshots.
  call.low_latency = suits_low_latency(call) &&
                     (sequencer_.context().internode() || call.snapshot.data == nullptr);
  record_uses(pending, stream);
  Sequencer::LaunchRequest request{FERRY_OP_COMBINE, pending.ticket,
                                   phases,           ctas,
                                   stream,           receiving && sequencer_.synchronous(),
                                   pending.waited,   /*behind_doorbell=*/!small};
  if (pending.signals.threshold != 0 && (phases & kSend) != 0) [[unlikely]] {
    // A whole call that takes two launches must not link them through its own ticket. A replay
    // could find that in use by the halves of a call in other graphs.
    request.whole_call = pending.by_blocks && receiving;
    follow_signals(pending, stream, request.whole_call);
    request.joined = pending.by_blocks;
    if (pending.by_blocks) request.phases &= ~kSend;
  }
  if (is_lone(pending, ctas)) [[unlikely]] {
    sequencer_.run(request, LoneCombineCall{call});
  } else if (request.phases != 0) {
    sequencer_.run(request, call);
  }
  pending.received = receiving;
}

// A trace's end is taken by the last CTA to arrive, and under masks all leave through the gate.
bool Combiner::is_lone(const PendingOp& pending, int ctas) const {
  const Context& context = sequencer_.context();
  const CombineCall& call = pending.call;
  return pending.new_plan && call.follows_gemm && context.ranks == 1 && call.low_latency &&
         !is_zero_copy(call) && !context.traced() && !context.masks &&
         call.plan.tokens <= kMaxPreloads / (call.plan.topk + call.biases) * ctas;
}

void Combiner::record_uses(const PendingOp& pending, ferry_stream stream) {
  const CombineCall& call = pending.call;
  for (const void* tensor : std::initializer_list<const void*>{
           call.x.data, call.bias[0].data, call.bias[1].data, call.out.data, call.routing.ids,
           call.routing.weights, call.extra.data, call.extra_out.data, pending.waited}) {
    heap_.record_stream(tensor, stream);
  }
}

void Combiner::follow_signals(const PendingOp& pending, ferry_stream stream, bool whole_call) {
  SignalledCall call{pending.call, pending.signals};
  call.low_latency = false;
  heap_.record_stream(call.signals.counters, stream);
  if (pending.by_blocks) {
    return sequencer_.run(
        {FERRY_OP_COMBINE, pending.ticket, kSend, pending.signal_ctas, stream,
         /*host_waits=*/false, pending.waited, /*behind_doorbell=*/false, whole_call},
        call);
  }
  sequencer_.wait_for_stream(FERRY_OP_COMBINE, stream);
  executor_.launch({pending.signal_ctas, stream}, only_waiting(sequencer_.context()), call);
}

}  // namespace ferry
