// Sleep and wake: giving back the memory that rows pass through, and taking it again at the same
// addresses. The window's control pages stay, and with them the epochs, the placement and the load.
//
// Each call has two steps. A step is local work and then a barrier of the hosts, which tells every
// rank whether any has failed. A barrier skips the ranks that are lost, closed or masked.
//
//   drain     Wait for this rank's device, and find that no operation is unfinished. Then close the
//             gate: mark the rank as halted on the device only, so that a replayed graph gives zero
//             counts and NaN, tells nobody, and touches no peer's memory.
//             Past the barrier, no rank will read or write another's rows. A neighbour has finished
//             every operation, so it has all that this rank sent, and its arrival has come behind
//             all that it sent.
//   release   Drop this rank's memory, and its mappings of its peers'.
//             Past the barrier nothing refers to the memory, so it is free when `sleep` returns.
//   commit    Allocate again, and send the neighbours the new key to the boxes.
//             Past the barrier every rank has memory, and has its neighbours' keys, which came
//             ahead of their arrivals. Every peer has also emptied its socket of old offers.
//   map       Drop the posts that skipped ranks left for later operations, since their rows are
//             gone. Offer the memory to the peers, and map theirs.
//             Past the barrier every rank has mapped all, so any may open its gate and begin.
//
// If a drain fails, all ranks stay awake. If a commit or a map fails, all release again and stay
// asleep. A rank that gives up waiting at a barrier stays in that step with its gate closed, since
// the others may yet pass, and its next `sleep` or `wake` goes on from there.
#pragma once

#include <optional>

#include "engine/bootstrap/node_memory.h"
#include "engine/ops/sequencer.h"

namespace ferry {

class Sleeper {
 public:
  Sleeper(Node& node, NodeMemory& memory, Heap& heap, Sequencer& sequencer)
      : node_(node), device_(*node.device()), memory_(memory), heap_(heap), sequencer_(sequencer) {}

  [[nodiscard]] bool awake() const { return stage_ == Stage::kAwake; }
  void sleep(ferry_stream stream);
  void wake(ferry_stream stream);
  // A close must halt in earnest, so that the peers hear of it.
  void open_gate();

 private:
  enum class Stage : uint8_t { kAwake, kDraining, kReleasing, kAsleep, kCommitting, kMapping };
  // The words of Progress that the gate replaces.
  struct Gate {
    uint64_t halted;
    uint64_t announced;
  };

  void finish_sleep();
  void finish_wake();
  void drain();
  void release();
  void commit();
  void map();
  void drop_early_posts();
  void set_gate(const Gate& gate);
  [[nodiscard]] std::vector<Segment::Range> pages_in_use() const;

  void step(Stage stage, void (Sleeper::*work)());
  std::optional<Error> barrier();
  [[nodiscard]] bool arrived(int rank, uint64_t number) const;
  [[nodiscard]] bool absent(int rank) const;
  template <class Done>
  void wait_for(int rank, Clock::time_point deadline, Done done) const;

  Node& node_;
  Device& device_;
  NodeMemory& memory_;
  Heap& heap_;
  Sequencer& sequencer_;
  Stage stage_ = Stage::kAwake;
  uint64_t steps_ = 0;        // The barriers at which this rank has arrived.
  std::optional<Gate> open_;  // What opens the gate again, while it is closed.
};

}  // namespace ferry
