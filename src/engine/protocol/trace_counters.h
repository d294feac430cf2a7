// The device's side of FERRY_TRACE.
//
// The kernels add to TraceCounters. Each launch begins by copying them to a ring in pinned memory,
// as a *sample*, so what a launch did is the difference between its sample and the next. No launch
// ends with a write to the host, which it would have to wait for, and a graph's replays are
// recorded like any other launch.
#pragma once

#include "core/limits.h"

namespace ferry {

// What an operation's fingerprints are of.
enum Fingerprint : int { kRowsIn, kRoutingIn, kBiasIn, kRowsOut, kFingerprints };

// Each rank has its own, on its device.
struct TraceCounters {
  uint64_t cursor;  // Words written to the ring.
  uint64_t ended;   // When the last launch ended.
  uint64_t fingerprints[kFingerprints];
  uint64_t waited[kMaxRanks];          // The nanoseconds spent waiting for each rank.
  uint64_t sent[kMaxRanks];            // The bytes of rows sent to each neighbour.
  uint64_t loaded;                     // The sequence number of the dispatch that filled `load`.
  uint64_t load[kMaxPhysicalExperts];  // By local expert: (its id + 1) << 32 | its rows.
};

// What the host knows of a launch. Traces hold the fields in this order.
struct LaunchLabel {
  enum Field : int {
    kOp,
    kPhases,
    kFlags,
    kTokens,
    kTopk,
    kExperts,
    kLayout,
    kDtype,
    kHidden,
    kRowBytes,
    kCapacity,  // The capacity plus one, or 0 for none.
    kQuantize,
    kLocalExperts,
    kFields
  };
  enum Flag : uint32_t {
    kWithPlan = 1,   // A dispatch that repeats a plan.
    kWeighted = 2,   //
    kSmall = 4,      // The batch is small.
    kInHeap = 8,     // A dispatch's output, or a combine's input, is in the heap.
    kCaptured = 16,  // The launch is part of a graph.
    kJoined = 32,    // The same API call made the launch before this one.
  };
  uint64_t field[kFields];
};

// Where a sample's words lie. The fields are the offsets of its arrays.
struct SampleLayout {
  enum : int {
    kLength,
    kNow,
    kEnded,
    kSequence,
    kGeneration,
    kHalted,
    kLoaded,
    kFingerprintHalves,
    kLabel = kFingerprintHalves + 2 * kFingerprints,
    kWaited = kLabel + LaunchLabel::kFields
  };
  int32_t sent;     // A word for each neighbour.
  int32_t written;  // A word for each peer.
  int32_t read;     // A word for each peer.
  int32_t load;     // A word for each local expert, to the end of the sample.

  static constexpr SampleLayout of(int ranks, int neighbours, int peers) {
    const int sent = kWaited + ranks;
    return {sent, sent + neighbours, sent + neighbours + peers, sent + neighbours + 2 * peers};
  }
};

// A word of the ring says in which lap it was written, and whether it opens a sample. So the host
// can tell a whole sample from a part of one, and the device needs no fence.
struct RingWord {
  static constexpr int kValueBits = 48;
  static constexpr uint64_t kValue = (uint64_t{1} << kValueBits) - 1;
  static constexpr uint64_t kOpens = kValue + 1;
  static constexpr int kLapShift = kValueBits + 1;

  static constexpr uint64_t lap_of(uint64_t position, int ring_bits) {
    return ((position >> ring_bits) + 1) << kLapShift;
  }
};

// All zero unless this rank is traced.
struct TraceHandle {
  TraceCounters* counters;
  uint64_t* ring;
  int32_t ring_bits;  // The ring has 2 ^ ring_bits words.
  int32_t length;     // The words in this launch's sample.
  SampleLayout layout;
  LaunchLabel label;
};

}  // namespace ferry
