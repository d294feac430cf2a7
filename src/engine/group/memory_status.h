// What a rank's StatusPage says of its memory: how far a sleep or a wake has come, and how much of
// its peers' heaps it maps.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "core/limits.h"

namespace ferry {

// A rank's arrival at a barrier of ops/sleep.h. It is one word, so that it needs no other ordering.
struct SleepStep {
  // Barriers count from 1. `error_text` is the number of the step's failure, or 0.
  SleepStep(uint64_t number, int64_t error_text)
      : word(number << 32 | static_cast<uint32_t>(error_text)) {}
  explicit SleepStep(uint64_t packed) : word(packed) {}

  [[nodiscard]] uint64_t number() const { return word >> 32; }
  [[nodiscard]] int64_t error_text() const { return static_cast<uint32_t>(word); }

  uint64_t word;
};

struct MemoryStatus {
  // Pairs with the load in `step`, and publishes all that the rank did in the step. Two places are
  // enough, since no rank gets two barriers ahead of one that it waits for.
  void arrive(SleepStep step) { steps.at(step.number() % 2).store(step.word); }
  // The latest arrival that shares its place with barrier `number`.
  [[nodiscard]] SleepStep step(uint64_t number) const {
    return SleepStep(steps.at(number % 2).load());
  }

  std::array<std::atomic<uint64_t>, 2> steps;
  // The other fields are for bootstrap/node_memory.h, and a relay's copy leaves them out.
  std::atomic<uint64_t> offers;  // The peers raise this, after sending a descriptor.
  std::array<std::atomic<int64_t>, kMaxPeers> heap_mapped;  // By peer.
};

}  // namespace ferry
