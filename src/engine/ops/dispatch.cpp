// A dispatch goes through `begin`, which checks the arguments, then `allocate` and `launch`.
//
// With a capacity or a plan the outputs' size is known, so a whole call runs the send and receive
// phases together. With neither, the host waits for a count phase, allocates, and then launches the
// receive phase.
#include "engine/ops/dispatch.h"

#include <algorithm>

#include "core/formats.h"
#include "core/tensor.h"
#include "engine/ops/arguments.h"
#include "engine/ops/schedule.h"

namespace ferry {
namespace {

// Describes a tensor in the plan's layout, with one value for each row, or `columns` of them.
ferry_tensor per_row(const ferry_plan& plan, int64_t dtype, int64_t columns = -1) {
  const auto type = static_cast<int32_t>(dtype);
  if (plan.layout != FERRY_LAYOUT_MASKED) {
    return columns < 0 ? dense(type, {plan.rows}) : dense(type, {plan.rows, columns});
  }
  return columns < 0 ? dense(type, {plan.local_experts, plan.capacity})
                     : dense(type, {plan.local_experts, plan.capacity, columns});
}

std::byte* allocate_table(const ferry_allocator& allocator, int output, int64_t bytes) {
  ferry_tensor table = dense(FERRY_UINT8, {bytes});
  return allocate_output(allocator, output, table);
}

}  // namespace

ferry_dispatch_result Dispatcher::Outputs::hand_over() {
  result.x_block = x.release();
  result.scales_block = scales.release();
  return result;
}

ferry_dispatch_result Dispatcher::dispatch(const ferry_dispatch_args& args, ferry_stream stream,
                                           LayerDispatch* layer) {
  Outputs outputs;
  PendingOp& pending = begin(args, stream, &outputs, layer);
  if (pending.needs_counts) {
    launch(pending, kSend | kCount, stream);
    return finish(pending, stream);
  }
  launch(pending, kSend | kReceive, stream);
  return outputs.hand_over();
}

ferry_ticket Dispatcher::send(const ferry_dispatch_args& args, ferry_stream stream) {
  PendingOp& pending = begin(args, stream, nullptr);
  launch(pending, kSend, stream);
  return pending.ticket;
}

bool Dispatcher::reads_late(const ferry_dispatch_args& args) const {
  ferry_plan plan{};
  return dispatch_call(args, node_, expert_counts(args), plan).header.small == 0;
}

ferry_dispatch_result Dispatcher::reserve(ferry_ticket ticket, ferry_stream stream) {
  sequencer_.require_in_flight(ticket, FERRY_OP_DISPATCH);
  PendingOp& pending = pending_.at(sequencer_.index(ticket));
  require(!pending.needs_counts,
          "without a capacity or a plan, the outputs' size is not known yet");
  Outputs outputs;
  allocate(pending, pending.call.header.small == 0, stream, outputs);
  // The outputs' memory may still be in use on this stream, and the receive half may come on
  // another.
  sequencer_.wait_for_stream(FERRY_OP_DISPATCH, stream);
  pending.reserved = outputs.result;
  return outputs.hand_over();
}

ferry_dispatch_result Dispatcher::receive(ferry_ticket ticket, ferry_stream stream) {
  sequencer_.require_in_flight(ticket, FERRY_OP_DISPATCH);
  PendingOp& pending = pending_.at(sequencer_.index(ticket));
  if (pending.needs_counts) launch(pending, kCount, stream);
  return finish(pending, stream);
}

// Checks the arguments, takes a ticket and allocates the plan. It allocates `outputs` too, if they
// are given and their size is known.
Dispatcher::PendingOp& Dispatcher::begin(const ferry_dispatch_args& args, ferry_stream stream,
                                         Outputs* outputs, LayerDispatch* layer) {
  const ferry_ticket ticket = sequencer_.next_ticket();
  PendingOp& pending = pending_.at(sequencer_.index(ticket));
  pending.ticket = ticket;
  pending.allocator = args.allocator;
  pending.reserved.reset();
  pending.layer = layer;
  pending.outside_heap = args.outside_heap != 0;
  pending.needs_counts = args.plan == nullptr && args.has_capacity == 0;
  try {
    require(!pending.needs_counts || node_.device()->capture(stream) == 0,
            "a CUDA graph can capture a dispatch only if it has a capacity");
    // Start now: by the time that the counts have come, the device has most likely passed the
    // heap's event too, and the output can reuse that memory.
    if (pending.needs_counts && !pending.outside_heap) heap_.start_reclaiming();
    DispatchCall& call = pending.call;
    call = dispatch_call(args, node_, expert_counts(args), pending.plan);
    pending.ctas = node_.cta_budget().for_call(call.plan.layout, args.num_sms);
    call.header.channels = pending.ctas.large;
    pending.waited = waits_of(args.waited, node_);
    call.header.host_waits = pending.needs_counts || sequencer_.synchronous() ? 1 : 0;
    executor_.require_scratch(sequencer_.context(), call);
    if (layer != nullptr) try_to_offer(pending, stream);
    if (!call.reuses_plan) {
      // One allocation holds both tables when the second's size is known.
      const int64_t sent = call.plan.sent_bytes();
      pending.plan.sent = call.plan.sent =
          allocate_table(args.allocator, FERRY_OUTPUT_PLAN_SENT,
                         sent + (pending.needs_counts ? 0 : call.plan.received_bytes()));
      if (!pending.needs_counts) pending.plan.received = call.plan.received = call.plan.sent + sent;
    }
    if (pending.needs_counts) allocate_counts(pending);
    if (outputs != nullptr && !pending.needs_counts) {
      allocate(pending, call.header.small == 0, stream, *outputs);
    }
  } catch (const Error& error) {
    sequencer_.refuse(FERRY_OP_DISPATCH, pending.needs_counts, error, stream);
  }
  return pending;
}

// No peer writes to a pulled output, so that leaves the heap to the batches.
void Dispatcher::try_to_offer(PendingOp& pending, ferry_stream stream) {
  DispatchCall& call = pending.call;
  LayerDispatch& layer = *pending.layer;
  if (call.header.small != 0 || !sequencer_.allows_overlap()) return;
  int64_t offset = 0;
  const int64_t bytes = call.routes_bytes(call.plan.tokens) + call.plan.tokens * call.cell();
  if (call.plan.ranks > 1) {
    ferry_tensor batch = dense(FERRY_UINT8, {bytes});
    layer.batch_block = allocate_in_heap(heap_, batch, stream);
    layer.batch = static_cast<std::byte*>(batch.data);
    offset = layer.batch_block ? heap_.offset_for_peers(batch.data, bytes) : -1;
  } else if (call.quantize != FERRY_QUANTIZE_NONE) {
    layer.batch = allocate_table(pending.allocator, FERRY_OUTPUT_SCRATCH, bytes);
  }
  if (offset < 0) {
    layer.batch_block.reset();
    call.missed |= node_.heap(node_.rank()) ? 1 << kMissedHeap : 0;
    return;
  }
  call.header.zero_copy = {offset, call.cell(), call.plan.tokens};
  layer.offered = pending.outside_heap = true;
}

ExpertCounts Dispatcher::expert_counts(const ferry_dispatch_args& args) const {
  const Settings& settings = node_.settings();
  const int num_experts = args.num_experts != 0 ? args.num_experts : settings.num_experts;
  if (table_width_ == 0) return ExpertCounts::by_default(num_experts, settings.ranks, node_.rank());
  require(args.to_ranks.ndim == 0, "to_ranks cannot be used with a placement table");
  require(num_experts == settings.num_experts, "num_experts is ", num_experts,
          ", but the placement table is for ", settings.num_experts);
  return {num_experts, table_width_, table_width_};
}

ferry_dispatch_result Dispatcher::finish(PendingOp& pending, ferry_stream stream) {
  bool large = pending.call.header.small == 0;
  Outputs outputs;
  if (pending.needs_counts) {
    const Report& report = sequencer_.report();
    pending.plan.rows = report.rows;
    pending.plan.arrivals = report.arrivals;
    large = report.any_large != 0;
    outputs.result.host_counts = report.counts;
  }
  try {
    allocate(pending, large, stream, outputs);
  } catch (const Error& error) {
    sequencer_.abandon(FERRY_OP_DISPATCH, error, pending.ticket, stream);
  }
  launch(pending, kReceive, stream);
  return outputs.hand_over();
}

// Peers write a large batch straight into an output in the heap. Small batches come through the
// window anyway, so the heap is worth using only for a `large` output, one that expects a large
// batch.
void Dispatcher::allocate_rows(PendingOp& pending, bool large, ferry_stream stream,
                               Outputs& outputs) {
  DispatchCall& call = pending.call;
  const ferry_plan& plan = pending.plan;
  const int64_t* field = call.header.shape.field;
  const bool has_scales = field[Shape::kScaleDtype] != 0;
  ferry_tensor& x = outputs.result.x;
  ferry_tensor& scales = outputs.result.scales;
  const WireFormat* wire = find_wire_format(call.quantize);
  x = wire != nullptr ? per_row(plan, wire->element_dtype, field[Shape::kHidden] / wire->packing)
                      : per_row(plan, field[Shape::kDtype], field[Shape::kHidden]);
  if (has_scales) scales = per_row(plan, field[Shape::kScaleDtype], field[Shape::kScales]);
  if (has_scales && call.swizzles()) {
    int64_t& rows = scales.shape[scales.ndim - 2];
    rows = round_up(rows, kSwizzleRows);
    if (scales.ndim == 3) scales.strides[0] = rows * scales.strides[1];
  } else if (has_scales && call.scale_layout == FERRY_SCALES_COLUMN_MAJOR) {
    const Region region = call.output(nullptr, nullptr, plan.rows, plan.capacity);
    scales.strides[0] = region.block_pitch;
    scales.strides[scales.ndim - 2] = region.scale_pitch;
    scales.strides[scales.ndim - 1] = region.scale_step;
  }

  if (!pending.outside_heap && (large || spares_page_faults(*node_.device(), x)))
    outputs.x = allocate_in_heap(heap_, x, stream);
  if (outputs.x && has_scales) {
    outputs.scales = allocate_in_heap(heap_, scales, stream);
    if (!outputs.scales) outputs.x.reset();
  }
  if (large && !pending.outside_heap && !outputs.x && node_.heap(node_.rank()) && plan.rows > 0)
    call.missed |= 1 << kMissedHeap;
  call.output_address = {{-1, call.format.bytes, plan.rows}, 0};
  const auto peers_reach = [&](const ferry_tensor& tensor) {
    return heap_.offset_for_peers(tensor.data, bytes_to_hold(tensor)) >= 0;
  };
  if (outputs.x && peers_reach(x) && (!has_scales || peers_reach(scales))) {
    call.output_address.data.offset = outputs.x->block->offset();
    if (has_scales) call.output_address.scales_offset = outputs.scales->block->offset();
  } else if (!outputs.x) {
    allocate_output(pending.allocator, FERRY_OUTPUT_X, x);
    if (has_scales) allocate_output(pending.allocator, FERRY_OUTPUT_SCALES, scales);
  }
  call.out_data = static_cast<std::byte*>(x.data);
  call.out_scales = static_cast<std::byte*>(scales.data);
}

void Dispatcher::allocate_counts(PendingOp& pending) {
  pending.counts = dense(FERRY_INT32, {pending.plan.local_experts});
  pending.call.out_counts = reinterpret_cast<int32_t*>(
      allocate_output(pending.allocator, FERRY_OUTPUT_COUNTS, pending.counts));
}

void Dispatcher::allocate(PendingOp& pending, bool large, ferry_stream stream, Outputs& outputs) {
  if (pending.reserved) {
    outputs.result = *pending.reserved;
    return;
  }
  allocate_rows(pending, large, stream, outputs);
  DispatchCall& call = pending.call;
  ferry_plan& plan = pending.plan;
  ferry_dispatch_result& result = outputs.result;
  const auto output = [&](int kind, ferry_tensor& tensor, const ferry_tensor& description) {
    tensor = description;
    return allocate_output(pending.allocator, kind, tensor);
  };
  const bool by_rank = plan.layout == FERRY_LAYOUT_RANK;
  const int columns = call.plan.rules.columns;
  // A host that has waited for the counts is holding up the device, so it has allocated these
  // before.
  if (!pending.needs_counts) allocate_counts(pending);
  result.counts = pending.counts;
  if (plan.has_weights != 0) {
    call.out_weights =
        reinterpret_cast<float*>(output(FERRY_OUTPUT_WEIGHTS, result.weights,
                                        per_row(plan, FERRY_FLOAT32, by_rank ? columns : -1)));
  }
  if (by_rank && columns > 0) {
    call.out_ids =
        output(FERRY_OUTPUT_TOPK_IDX, result.topk_idx, per_row(plan, plan.index_dtype, columns));
  }
  if (pending.layer != nullptr && pending.layer->offered) {
    pending.table = reinterpret_cast<PulledRow*>(allocate_table(
        pending.allocator, FERRY_OUTPUT_SCRATCH, plan.rows * int64_t{sizeof(PulledRow)}));
  }
  if (pending.needs_counts) {
    call.plan.arrival_room = static_cast<int32_t>(plan.arrivals);
    plan.received = call.plan.received =
        allocate_table(pending.allocator, FERRY_OUTPUT_PLAN_RECEIVED, call.plan.received_bytes());
  }
  result.plan = plan;
  if (pending.layer != nullptr) pending.layer->allocate(result);
}

void Dispatcher::launch(PendingOp& pending, uint32_t phases, ferry_stream stream) {
  DispatchCall& call = pending.call;
  call.low_latency = (phases & kCount) == 0 && suits_low_latency(call);
  const bool receiving = (phases & kReceive) != 0;
  const bool small = call.header.small != 0;
  int ctas = small ? pending.ctas.small : pending.ctas.large;
  if ((phases & kCount) != 0 && sequencer_.context().internode()) {
    // All of the CTAs forward the carried ranks' small batches.
  } else if (phases == kCount) {
    ctas = 1;
  } else if (!receiving && !sequencer_.synchronous()) {
    // One CTA to push each token is enough, beside those that plan.
    ctas = std::min(ctas, call.plan.tokens + call.small_planners());
  }
  for (const void* input : std::initializer_list<const void*>{
           call.x.data, call.x.scales, call.routing.ids, call.routing.weights, call.to_ranks,
           call.counts, call.overflow, pending.waited}) {
    heap_.record_stream(input, stream);
  }
  const bool host_waits = (phases & kCount) != 0 || (receiving && sequencer_.synchronous());
  const bool joined = pending.needs_counts && receiving;  // It follows the count phase.
  Sequencer::LaunchRequest request{
      FERRY_OP_DISPATCH,          pending.ticket, phases, ctas, stream, host_waits, pending.waited,
      /*behind_doorbell=*/!small,
      /*whole_call=*/false,       joined};
  if (const LayerDispatch* layer = pending.layer; layer != nullptr && layer->offered) [[unlikely]] {
    request.within_layer = receiving;
    sequencer_.run(request, PulledDispatchCall{call, layer->batch, pending.table, layer->pullers});
  } else {
    sequencer_.run(request, call);
  }
  if (receiving) sequencer_.retire(pending.ticket, call.reuses_plan ? nullptr : call.plan.sent);
}

}  // namespace ferry
