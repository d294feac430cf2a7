// The memory behind a node's windows and heaps after the bootstrap: a lazy heap's growth, and what
// a sleep gives back and a wake takes again. No address ever changes.
//
// A rank commits memory behind a range of its own segment, and *offers* it to each peer: it sends
// the descriptor, and then raises that peer's MemoryStatus::offers. Offering waits for nobody. A
// peer maps what it finds at its next call, and then says how far it has mapped that heap. Until
// all have, a block there is treated like a tensor outside the heap, which costs only speed.
#pragma once

#include "engine/bootstrap/node.h"
#include "engine/heap.h"

namespace ferry {

class NodeMemory final : public Heap::Backing {
 public:
  explicit NodeMemory(Node& node);

  bool cover(int64_t end) override;
  [[nodiscard]] bool peers_reach(int64_t end) override;
  // Maps the growth of the peers' heaps.
  void accept_growth();
  [[nodiscard]] int64_t heap_committed() const { return committed_; }

  // The steps of a sleep and a wake, which ops/sleep.cpp puts in order. `kept` is the part of the
  // heap that is in use.
  void release(Segment::Ranges kept);
  void commit(Segment::Ranges kept);
  void offer_all(int rank);
  // Maps what has been offered since `commit`, and returns whether that includes all of `rank`'s.
  bool has_mapped(int rank);
  // Kernels write rows to a peer before they find that it is lost, so its window cannot be a hole.
  void stub_window(int rank);

 private:
  void offer(int rank, std::span<const Extent> extents);

  Node& node_;
  const Settings& settings_;
  MemoryStatus& status_;
  Segment* heap_;      // This rank's, or null.
  int64_t committed_;  // How much of it has memory on the device.
  int64_t reached_;    // How much of it all the peers are known to map.
  bool growth_failed_ = false;
  uint64_t offers_seen_ = 0;
  std::bitset<kMaxRanks> mapped_;    // The peers whose memory this wake has mapped.
  std::bitset<kMaxRanks> unmapped_;  // The peers whose heaps have a part that could not be mapped.
};

}  // namespace ferry
