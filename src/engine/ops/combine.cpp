#include "engine/ops/combine.h"

#include "core/tensor.h"
#include "engine/ops/arguments.h"
#include "engine/ops/low_latency.h"

namespace ferry {
namespace {

bool lends(const CombineCall& call) { return call.header.lent.offset >= 0; }

}  // namespace

void Combiner::combine(const ferry_combine_args& args, ferry_stream stream,
                       ferry_combine_result& result) {
  std::unique_ptr<ferry_block> block;
  Flight& flight = begin(args, stream, &block);
  flight.call.header.alone = 1;  // The device knows whether an earlier one is in flight.
  launch(flight, kSend | kReceive | (lends(flight.call) ? kRelease : 0U), stream);
  sequencer_.retire(flight.ticket);
  result.out = flight.out;
  result.out_block = block.release();
}

ferry_ticket Combiner::send(const ferry_combine_args& args, ferry_stream stream) {
  Flight& flight = begin(args, stream, nullptr);
  launch(flight, kSend, stream);
  return flight.ticket;
}

void Combiner::receive(ferry_ticket ticket, bool keep_input, ferry_stream stream,
                       ferry_combine_result& result) {
  sequencer_.require_in_flight(ticket, FERRY_OP_COMBINE);
  Flight& flight = flights_.at(sequencer_.index(ticket));
  require(!flight.received, "this combine has been received already");
  std::unique_ptr<ferry_block> block;
  try {
    block = allocate(flight, stream);
  } catch (const Error& error) {
    sequencer_.abandon(FERRY_OP_COMBINE, error, ticket, stream);
  }
  launch(flight, kReceive | (lends(flight.call) && !keep_input ? kRelease : 0U), stream);
  // Whether or not this rank lends: the operations in flight must be the same on every rank.
  keep_input ? sequencer_.count(ticket) : sequencer_.retire(ticket);
  result.out = flight.out;
  result.out_block = block.release();
}

void Combiner::release(ferry_ticket ticket, ferry_stream stream) {
  if (!sequencer_.in_flight(ticket, FERRY_OP_COMBINE)) return;
  const Flight& flight = flights_.at(sequencer_.index(ticket));
  require(flight.received, "this combine has not been received yet");
  if (lends(flight.call)) {
    heap_.record_stream(flight.call.x.data, stream);
    sequencer_.run({FERRY_OP_COMBINE, ticket, kRelease, 1, stream}, ControlCall{});
  }
  sequencer_.retire(ticket);
}

// Allocates the output too, if `block` is given.
Combiner::Flight& Combiner::begin(const ferry_combine_args& args, ferry_stream stream,
                                  std::unique_ptr<ferry_block>* block) {
  if (args.plan != nullptr) sequencer_.position().begin_combine(args.plan->sent);
  const ferry_ticket ticket = sequencer_.next_ticket();
  Flight& flight = flights_.at(sequencer_.index(ticket));
  try {
    flight = {
        ticket, combine_call(args, node_), args.out, args.allocator, waits_of(args.waited, node_),
        false,  args.outside_heap != 0};
    CombineCall& call = flight.call;
    executor_.require_scratch(scratch_bytes(sequencer_.context(), call));
    call.header.host_waits = sequencer_.synchronous() ? 1 : 0;
    HeapRows& lent = call.header.lent;
    // A row that is read where it lies has no room for a seal.
    if (lent.rows > 0 && lent.pitch <= INT32_MAX && !call.verify) {
      lent.offset = heap_.offset_of(call.x.data, (lent.rows - 1) * lent.pitch + call.row_bytes);
    }
    if (block != nullptr) *block = allocate(flight, stream);
  } catch (const Error& error) {
    sequencer_.refuse(FERRY_OP_COMBINE, false, error, stream);
  }
  return flight;
}

std::unique_ptr<ferry_block> Combiner::allocate(Flight& flight, ferry_stream stream) {
  if (flight.out.ndim != 0) return nullptr;
  CombineCall& call = flight.call;
  flight.out = dense(call.dtype, {call.plan.tokens, call.row_bytes / dtype_bytes(call.dtype)});
  std::unique_ptr<ferry_block> block;
  if (!flight.outside_heap && spares_page_faults(*node_.device(), flight.out)) {
    block = allocate_in_heap(heap_, flight.out, stream);
  }
  if (!block) allocate_output(flight.allocator, FERRY_OUTPUT_X, flight.out);
  call.out = {static_cast<std::byte*>(flight.out.data), call.row_bytes};
  return block;
}

void Combiner::launch(Flight& flight, uint32_t steps, ferry_stream stream) {
  CombineCall& call = flight.call;
  const bool receiving = (steps & kReceive) != 0;
  int teams = call.plan.tokens <= call.small_tokens ? node_.budget().small : node_.budget().lanes;
  const bool moves = sequencer_.context().across() ? call.plan.tokens <= call.small_tokens
                                                   : call.pushes(call.header);
  if (!receiving && !moves) teams = 1;  // There is only the header to write.
  call.express = suits_express(call, receiving ? teams : node_.budget().small);
  for (const void* tensor : std::initializer_list<const void*>{
           call.x.data, call.bias[0].data, call.bias[1].data, call.out.data, call.routing.ids,
           call.routing.weights, flight.waited}) {
    heap_.record_stream(tensor, stream);
  }
  sequencer_.run({FERRY_OP_COMBINE, flight.ticket, steps, teams, stream,
                  receiving && sequencer_.synchronous(), flight.waited},
                 call);
  flight.received = receiving;
}

}  // namespace ferry
