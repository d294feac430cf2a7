// The arguments and the scratch of the kernel that waits for a combine's signals, which is in
// kernels/combine/signals.h.
#pragma once

#include "engine/protocol/scratch.h"

namespace ferry {

// The counters that a producer raises as it finishes blocks of a combine's input. The rows are in
// `groups`: the local experts in the masked layout, and otherwise just one. Each group is cut into
// `blocks`, and the counters are [groups][blocks].
struct Signals {
  const int32_t* counters;
  int32_t groups;
  int32_t group_rows;
  int32_t blocks;
  int32_t block_rows;
  int32_t threshold;  // 0 if the call has no signals.

  [[nodiscard]] constexpr int count() const { return groups * blocks; }

  // A block's *position* is its index in [blocks][groups]. Only each group's first few blocks have
  // rows, so in that order they lie together, and different threads poll them.
  [[nodiscard]] constexpr int position_of(int row) const {
    const int group = quotient(row, group_rows);
    return quotient(row - group * group_rows, block_rows) * groups + group;
  }
  [[nodiscard]] constexpr int block_at(int position) const { return quotient(position, groups); }
  [[nodiscard]] constexpr int group_at(int position) const {
    return position - block_at(position) * groups;
  }
  [[nodiscard]] constexpr const int32_t& counter_at(int position) const {
    return counters[group_at(position) * blocks + block_at(position)];
  }
};

// A launch of this runs the combine's send phase, unless its context is from `only_waiting`.
struct SignalledCall : CombineCall {
  Signals signals;
};

// The context of a launch that only waits for the signals. It runs no phase, so no trace shows it.
constexpr Context only_waiting(Context context) {
  context.phases = 0;
  context.trace = {};
  return context;
}

struct SignalScratch {
  // What a CTA knows of a block. A block is kFresh for the one pass in which its rows are pushed.
  enum Block : uint8_t { kUnused, kAwaited, kFresh, kDone };
  struct Fixed {
    int32_t due[kTableEntries];  // The arrivals that have rows to push in this pass.
    int32_t listed;              // How many those are.
    int32_t end;                 // The position after the last block that the CTA needs.
  };

  // It follows the CombineScratch of a send phase.
  FERRY_HOST_DEVICE SignalScratch(BumpAllocator allocator, const Context& context,
                                  const SignalledCall& call) {
    if ((context.phases & kSend) != 0) {
      allocator.take<std::byte>(
          CombineScratch(allocator, call, call.plan.ranks, call.plan.bins()).bytes);
    }
    fixed = allocator.take<Fixed>();
    blocks = allocator.take<Block>(call.signals.count());
    bytes = allocator.used();
  }

  Fixed* fixed;
  Block* blocks;  // By position.
  int bytes;
};

inline int scratch_bytes(const Context& context, const SignalledCall& call) {
  return SignalScratch(BumpAllocator(nullptr), context, call).bytes;
}

}  // namespace ferry
