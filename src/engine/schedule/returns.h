// The parts of combine that are the same within a node and across nodes.
#pragma once

#include "engine/schedule/operation.h"

namespace ferry {

template <class Team>
FERRY_SHARED void write_combine_header(const Operation<Team>& op, const CombineCall& call,
                                       int64_t stamp) {
  op.write_header(call.header, {stamp, 0});
  if (stamp == 0) op.write_fault([&] { return Fault{Fault::kDeadPlan, op.context.rank}; });
}

// A token has a cell for each slot, or for each peer where those are fewer.
FERRY_SHARED std::byte* cell_of(const CombineCall& call, std::byte* cells, int token, int peer,
                                int slot) {
  const int index = call.cells < call.plan.topk ? peer : slot;
  return cells + (int64_t{token} * call.cells + index) * call.cell();
}

// Where peer p's input can be read, if anywhere.
template <class Team>
FERRY_SHARED CombineScratch::Input find_input(const Operation<Team>& op, const CombineCall& call,
                                              int p, const HeapRows lent, const PeerHeap heap) {
  if (p == op.context.peer) return {call.x, lent.rows};
  if (lent.offset < 0) return {{nullptr, 0}, lent.rows};
  op.team.max(&op.scratch.summary.any_lender, 1);
  const bool sound = lent.rows > 0 && lent.rows <= kMaxRows && lent.pitch >= 0 &&
                     lent.pitch <= INT32_MAX &&
                     ((lent.offset | lent.pitch) & (dtype_bytes(call.dtype) - 1)) == 0 &&
                     lent.offset <= heap.bytes - call.row_bytes - (lent.rows - 1) * lent.pitch;
  // With no rows, any attempt to read one is an error.
  if (!sound) return {{op.window(op.context.peer), 0}, 0};
  return {{heap.data + lent.offset, lent.pitch}, lent.rows};
}

// Fills the output of a combine that failed with NaN.
template <class Team>
FERRY_SHARED void poison(const Team& team, const CombineCall& call) {
  const bool wide = call.dtype == FERRY_FLOAT32;
  for (int token = 0; token < call.plan.tokens; ++token) {
    auto* halves = reinterpret_cast<uint16_t*>(call.out.data + token * call.out.pitch);
    team.spread(call.row_bytes / 2,
                [&](int i) { halves[i] = wide && i % 2 == 0 ? 0xffff : kNan16; });
  }
}

}  // namespace ferry
