// What a communicator with masks keeps on the device, and what its kernels and its host tell each
// other. group/masks.h says how the hosts agree, and kernels/sync/masking.h what the kernels do.
#pragma once

#include <algorithm>
#include <compare>

#include "core/limits.h"

namespace ferry {

// What one rank holds of another: its *term*, which each unmasking raises, and the first operation
// from which it is masked in that term. A record only ever rises, so two merge into the higher.
struct MaskRecord {
  static constexpr int kTermShift = 44;
  static constexpr uint64_t kNever = (uint64_t{1} << kTermShift) - 1;
  static constexpr uint64_t kLastTerm = (uint64_t{1} << (64 - kTermShift)) - 1;

  uint64_t word;

  [[nodiscard]] constexpr uint64_t term() const { return word >> kTermShift; }
  [[nodiscard]] constexpr uint64_t from() const { return kNever - (word & kNever); }
  [[nodiscard]] constexpr bool masked() const { return from() != kNever; }
  [[nodiscard]] constexpr MaskRecord masked_from(uint64_t operation) const {
    return {word >> kTermShift << kTermShift |
            (kNever - std::min({operation, from(), kNever - 1}))};
  }
  [[nodiscard]] constexpr MaskRecord unmasked() const { return {(term() + 1) << kTermShift}; }

  constexpr auto operator<=>(const MaskRecord&) const = default;
};

// How long a rank holds out for what it cannot mask its way past: a majority, a rank that is itself
// waiting, or one that has stopped within a call. A kernel's own deadline is twice this.
constexpr uint64_t patience_ns(uint64_t timeout_ns) { return 4 * timeout_ns + 5'000'000'000; }

// In a rank's State.
struct MaskState {
  uint64_t term;         // This rank's own.
  uint64_t returned_at;  // The operation with which it last came back, or 0.
  // MaskReport::masked, for the ranks that this one has barred. It spares a trip to the host.
  uint64_t barred[kMaxRanks];
  // For each buffer and peer, the last operation whose stand-in a thread has begun to write, and
  // the last whose stand-in is complete.
  uint64_t claimed[kMaxInFlight + 1][kMaxPeers];
  uint64_t written[kMaxInFlight + 1][kMaxPeers];
};

// In a rank's Control, where its peers reach it.
struct MaskGate {
  uint64_t running;  // How many of the rank's CTAs are in a launch.
  // From each peer: the rank may launch nothing while its term is below this.
  uint64_t least_term[kMaxPeers];
};

// In a rank's Report.
struct MaskReport {
  // From the host: the MaskRecord of each rank that the group has agreed to mask, or 0.
  uint64_t masked[kMaxRanks];
  uint64_t ended[kMaxRanks];  // From the host: the rank has closed, or its process has ended.
  uint64_t left_out;          // From the host: the others go on without this rank.
  // From the kernels: the operation in which they are waiting for each rank, or 0.
  uint64_t awaited[kMaxRanks];
  uint64_t
      missed[kMaxRanks];  // From the kernels: a wait has fallen short after the rank had ended.
  uint64_t halted;        // From the kernels: this rank has halted because it is left out.
};

// Header::zero_copy.rows in the header that stands in for a masked rank's.
inline constexpr int64_t kStandInRows = -1;
// Between nodes every rank is a node of its own, so this entry of its mailboxes is free for the
// stand-in of all its masked neighbours.
inline constexpr int kNeighboursStandIn = 1;

}  // namespace ferry
