// What a rank keeps from one launch to the next, and what its kernels report to its host. No peer
// reads or writes any of it.
#pragma once

#include <cstddef>

#include "core/limits.h"
#include "engine/protocol/header.h"
#include "engine/protocol/masks.h"

namespace ferry {

// A dispatch counts into *bins*: first its top-k slots for each physical expert, and then its
// tokens for each rank.
inline constexpr int kMaxBins = kMaxPhysicalExperts + kMaxRanks;
// The most CTAs that share the planning of one batch.
inline constexpr int kMaxPlanners = 32;

// An operation's number in the order of all operations, and the buffer that follows from it.
struct alignas(16) Sequence {
  uint64_t number;
  int32_t buffer;
  // In a ticket, this is the Context::claim of the operation that awaits its receive phase. That
  // phase inverts the bits, after which only the operation's release phase accepts the ticket.
  uint32_t claim;
};

// A *ticket* keeps an operation's Sequence from one of its launches to the next. Eager and captured
// operations have kMaxInFlight each, and the last serves a whole call that takes two launches:
// one between nodes, or a combine with signals.
inline constexpr int kTickets = 2 * kMaxInFlight + 1;

// Which physical experts hold a copy of which logical expert.
struct Placement {
  int64_t hash;  // A hash of the table, or 0 if there is none and expert e is physical expert e.
  int32_t experts_per_rank;
  // The number of logical experts. One with no copy is lost, and its slots go nowhere.
  int32_t experts;
  // The copies of expert e are physical_experts[first[e] ... first[e + 1]).
  int16_t first[kMaxPhysicalExperts + 1];
  int16_t physical_experts[kMaxPhysicalExperts];
  int16_t expert[kMaxPhysicalExperts];  // The logical expert of each physical one.
};

// The ways to fall off a fast path, as ferry_slow_calls lists them.
enum SlowPath : int { kMissedWindow, kMissedSchedule, kMissedHeap, kSlowPaths };

// A rank's heap, as this rank maps it.
struct PeerHeap {
  std::byte* data;
  int64_t bytes;
};

// The part of a rank's state that a recovery replaces.
struct Progress {
  Sequence next;         // What the next operation will take.
  uint64_t finished;     // How many operations have finished, counted as sequence numbers are.
  uint64_t credit_owed;  // Whether the credit for the operation before `next` is still to be sent.
  uint64_t net_credit_owed;  // The operation whose credit the neighbours are still to get, or 0.
  uint64_t generation;       // Starts at 1, and each recovery raises it.
  uint64_t halted;           // The last generation in which this rank halted.
  uint64_t announced;        // The last generation in which it told its peers that it had.
  Fault fault;               // Why it halted.
};

// The points of a launch at which its CTAs count themselves in.
enum Meeting : int { kSent, kReceived, kForwarded, kReturned, kPlanned, kMeetings };

// What a launch's CTAs count together. The last to arrive at the next Meeting zeroes it again.
struct Tallies {
  uint32_t arrived[kMeetings];
  uint64_t staged_rows;              // The cells that a small combine has taken in its share.
  uint64_t gave_up;                  // The CTAs that did not see all the peers post in time.
  uint64_t message_rows[kMaxRanks];  // The rows in the message to each neighbour.
  // For each expert, the parts of tiles that a layer's first GEMM has written. The second GEMM,
  // in the same launch, waits for them, and zeroes them as it ends.
  uint32_t finished_tiles[kMaxPhysicalExperts];
};

// The most CTAs that move a dispatch's rows beside a GEMM.
inline constexpr int kMaxPullers = 32;
inline constexpr uint64_t kAllRowsReady = UINT64_MAX;

// Shares out a launch's tiles. Both words are 0 between launches.
struct TileCounter {
  uint32_t next;
  uint32_t ended;  // The clusters that have found no tile left.
};

// What the launches of a layer tell each other while they run side by side.
struct OverlapState {
  // For each puller, a row below which it has written all of its own. If none is 0, the dispatch's
  // counts and weights are there too.
  alignas(128) uint64_t rows_ready[kMaxPullers];
  alignas(128) uint64_t met;  // An epoch for each barrier among the dispatch's CTAs.
  uint64_t all_offered;       // Whether every rank offered its batch in the last such dispatch.
  alignas(128) TileCounter tiles[2];  // Two launches may be running at once, so they take turns.
};

// A rank's own state. It is on the device, so that a graph's replays advance it too.
struct State {
  Progress progress;
  uint64_t ops_listed;  // Lets just one CTA fill Report::ops.
  uint64_t commands;    // How many commands the proxy has been given.
  Sequence tickets[kTickets];

  PeerHeap heap[kMaxPeers];
  uint64_t link_bytes[2][kMaxPeers];  // The bytes written to each peer, and the bytes read from it.
  // planned[i] = n says that partial[i] holds planner i's counts for operation n, followed by its
  // first bad slot. A small batch on one node has no partial counts. There, planned[0] = n says
  // that the low-latency schedule planned the batch.
  uint64_t planned[kMaxPlanners];
  int32_t partial[kMaxPlanners][kMaxBins + 1];
  // The rows that the whole group has sent to each logical expert.
  uint64_t load[kMaxPhysicalExperts];
  Placement placement;
  Tallies tallies;
  // For each neighbour, an operation whose buffer an earlier launch has found it to have freed. Odd
  // and even operations take turns, since one's CTAs may be reading while the next's is written.
  uint64_t credited[2][kMaxRanks];
  uint64_t slow_calls[kSlowPaths];
  // For each buffer, the last operation that was counted there, so that none is counted twice.
  uint64_t last_slow[kMaxInFlight + 1][kSlowPaths];
  MaskState masks;
  OverlapState overlap;
};

// What a rank's kernels and its host tell each other, in pinned memory.
struct Report {
  uint64_t answered;  // The Context::call that the fields from `verdict` to `counts` answer.
  Fault verdict;
  int64_t rows;
  int64_t arrivals;
  int64_t any_large;
  int32_t counts[kMaxPhysicalExperts];
  uint64_t halted;                  // The last generation in which this rank halted.
  Fault fault;                      // Why it did.
  uint64_t abort;                   // From the host: the generation in which waits must give up.
  uint64_t lost;                    // From the host: 1 + the first rank that was lost.
  uint64_t ops_listed;              // The last operation in which the ranks were out of step.
  uint8_t ops[kMaxRanks];           // What each rank was doing then.
  uint64_t slow_calls[kSlowPaths];  // A copy of the State's.
  MaskReport masks;
};

}  // namespace ferry
