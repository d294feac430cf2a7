// What all the parts of the dispatch kernel share: the call, the plan, the scratch, and where rows
// lie in a window.
#pragma once

#include "engine/protocol/scratch.h"

namespace ferry {

class DispatchBase {
 public:
  // Between nodes, the parts that work inside one node get a `plan` and a `scratch` that are cut
  // down to that node's ranks.
  FERRY_DEVICE_FN DispatchBase(const Context& context, const DispatchCall& call, const Plan& plan,
                               const DispatchScratch& scratch)
      : context_(context),
        call_(call),
        plan_(plan),
        scratch_(scratch),
        fixed_(*scratch.fixed),
        me_(context.peer) {}
  // For a group on one node. `memory` is the CTA's scratch.
  FERRY_DEVICE_FN DispatchBase(const Context& context, const DispatchCall& call, const Plan& plan,
                               std::byte* memory)
      : DispatchBase(
            context, call, plan,
            DispatchScratch(BumpAllocator(memory), call, call.plan.ranks, call.plan.ranks)) {}

  // Indices into scratch_.regions. Region p is where rows for rank p go: its output, or while a
  // small batch is pushed, this rank's area of its window. These two follow.
  [[nodiscard]] FERRY_DEVICE_FN int window_of(int rank) const { return plan_.ranks + rank; }
  [[nodiscard]] FERRY_DEVICE_FN int input() const { return 2 * plan_.ranks; }

  // A run of tokens lies in an `area` of a window as: routes | checksums, if verified | cells.
  [[nodiscard]] FERRY_DEVICE_FN int64_t bytes_for(int tokens) const {
    return call_.routes_bytes(tokens) + tokens * call_.cell();
  }
  [[nodiscard]] FERRY_DEVICE_FN uint32_t* checksums(void* area, int tokens) const {
    return reinterpret_cast<uint32_t*>(static_cast<PackedRoute*>(area) + tokens * plan_.topk);
  }
  [[nodiscard]] FERRY_DEVICE_FN Region cells(std::byte* area, int tokens) const {
    return call_.packed_rows(area + call_.routes_bytes(tokens), call_.cell(), tokens);
  }

  [[nodiscard]] FERRY_DEVICE_FN Region own_output() const {
    return call_.output(call_.out_data, call_.out_scales, call_.output_address.data.rows,
                        call_.header.capacity);
  }
  // Whether this rank holds that physical expert.
  [[nodiscard]] FERRY_DEVICE_FN bool here(int physical_id) const {
    return below(physical_id - me_ * plan_.experts_per_rank, plan_.experts_per_rank);
  }

  // The most rows in one copy list, if each has `fanout` destinations.
  static FERRY_DEVICE_FN int table_rows(int fanout) {
    return std::min(small_quotient(kTableEntries, fanout), int{kScatterRows});
  }

 protected:
  const Context& context_;
  const DispatchCall& call_;
  const Plan& plan_;
  const DispatchScratch scratch_;
  DispatchScratch::Fixed& fixed_;
  const int me_;  // This rank's number in its node.
};

}  // namespace ferry
