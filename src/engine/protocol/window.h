// What the ranks of a node write to each other, and where it lies. link_wire.h has the rest.
//
// Each rank has one window segment, which all its peers map:
//
//   Control | a mailbox for each slot | the window: a share for each slot
//   mailbox = Mailbox | counts [peers][kMaxBins] | Header [ranks] | node counts [ranks][node bins]
//
// A *rank* is numbered in its group and a *peer* in its node. On one node the two are the same, and
// the last two parts of a mailbox are unused.
//
// There is one slot more than there may be operations in flight. Operation n uses slot n % slots.
// Entry [p] of any array is written by peer p alone. Every flag is an epoch: it only rises, and
// nothing ever clears it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/limits.h"

namespace ferry {

// Raise it with any change to this file or link_wire.h: ranks of different versions refuse to meet.
inline constexpr uint32_t kProtocolVersion = 8;

// A rank counts its slots for each place, then its tokens for each rank.
inline constexpr int kMaxBins = kMaxPhysicalExperts + kMaxRanks;
inline constexpr int kMaxPlanners = 16;
inline constexpr int64_t kCellAlignment = 128;

// Why an operation failed. faults.cpp turns each into words.
struct Fault {
  enum Code : int64_t {
    kNone,
    kRefused,         // note
    kBadExpert,       // token, slot, id, number of experts
    kMismatch,        // field, the rank's value, another rank, that rank's value
    kCapacity,        // rows, capacity, local expert or -1
    kTooManyRows,     // rows
    kDeadPlan,        //
    kPlacementWidth,  // the operation's, the table's
    kLate,            // the rank that waited
    kLostTicket,      //
    kInterrupted,     //
    kClosed,          //
    kAbandoned,       // note
    kOutOfBounds,     // value, limit
    kCorrupt,         // token, its owner, the rank that checked it, the sequence number
    kLost,            //
    kOutOfStep,       // its operation, another rank, that rank's operation, the sequence number
    kTooManyRanks,    // token, limit
    kNotDispatched,   // token, slot, id
    kUnflaggedDrop,   // token, slot, id
    kRecovering,      //
  };
  int64_t code;
  int64_t rank;  // The culprit.
  int64_t value[4];
  int64_t op;  // Filled in when a rank halts.
};

// What must be equal on all ranks.
struct Shape {
  enum Field : int {
    kOp,
    kLayout,
    kRules,  // Rules::code, and from bit 32 ferry_rules::max_tokens
    kTopk,
    kExperts,
    kDtype,
    kHidden,
    kScaleDtype,
    kScales,
    kQuantize,
    kScaleLayout,
    kAlignment,
    kWeighted,
    kPlan,  // Which dispatch made the plan, or 0 for new routing.
    kPlacement,
    kExpertsPerRank,
    kFields
  };
  int64_t field[kFields];
};

// Rows in a rank's heap. The offset is negative when they lie elsewhere.
struct HeapRows {
  int64_t offset;
  int64_t pitch;
  int64_t rows;
};

// Opens every operation.
struct Header {
  Shape shape;
  int64_t tokens;
  int64_t capacity;    // Negative for none.
  int64_t small;       // Dispatch: the rows came with this header.
  int64_t host_waits;  // An error sticks unless every rank's host will see it.
  int64_t alone;       // No other operation of this rank is in flight before this one ends.
  HeapRows zero_copy;  // Combine: the input, if peers may read it in place.
  Fault fault;
};
inline constexpr int kHeaderWords = sizeof(Header) / sizeof(int64_t);

// Where a dispatch's output lies. It follows the header, because the counts may decide it.
struct OutputAddress {
  HeapRows data;
  int64_t scales_offset;
};

// One slot of one token, as its owner planned it.
struct Route {
  int32_t ordinal;  // Among the owner's slots for this place. In the rank layout, see Rules.
  int32_t arrival;  // Among the owner's tokens for this place's rank.
  int32_t order;    // In the token's grouped sum. Unused slots come last.
  float weight;
  int32_t physical_id;  // Rank x experts per rank + local expert. Negative for an unused slot.
  int32_t
      index_on_rank;  // Among the token's slots on that rank. LocalSlot 0 carries the row there.
  int32_t others_on_rank;  // How many other slots the token has on that rank.
};

// As it lies in memory. Whole words make it one load on a GPU, where narrow fields make it five.
class alignas(16) PackedRoute {
 public:
  PackedRoute() = default;
  constexpr explicit PackedRoute(const Route& route)
      : ordinal_(route.ordinal),
        arrival_(bits(route.arrival, 0) | bits(route.order, 24)),
        weight_(route.weight),
        physical_id_(bits(route.physical_id & 0xffff, 0) | bits(route.index_on_rank, 16) |
                     bits(route.others_on_rank, 24)) {}

  [[nodiscard]] constexpr int physical_id() const { return static_cast<int16_t>(physical_id_); }
  // Of the first of a token's slots on a rank. Any other's is no rank's place.
  [[nodiscard]] constexpr int lead_physical_id() const {
    return static_cast<int>(physical_id_ & 0xffffff);
  }
  [[nodiscard]] constexpr Route unpacked() const {
    return {ordinal_,
            static_cast<int>(arrival_ & 0xffffff),
            static_cast<int>(arrival_ >> 24),
            weight_,
            physical_id(),
            static_cast<int>(physical_id_ >> 16 & 0xff),
            static_cast<int>(physical_id_ >> 24)};
  }

 private:
  static constexpr uint32_t bits(int value, int shift) {
    return static_cast<uint32_t>(value) << shift;
  }

  int32_t ordinal_;
  uint32_t arrival_;  // 24 bits, then the order.
  float weight_;
  uint32_t physical_id_;  // 16 bits, then the member and the others.
};
static_assert(sizeof(PackedRoute) == 16 && kMaxTokens < 1 << 24 && kMaxTopk <= 256);

// Whose row a checksum is for.
struct alignas(8) Tag {
  uint32_t token : 24;
  uint32_t slot : 8;
  int16_t sender;  // Negative for a row that has no checksum.
  int16_t owner;

  static constexpr Tag of(int sender, int owner, int token, int slot) {
    return {static_cast<uint32_t>(token), static_cast<uint32_t>(slot), static_cast<int16_t>(sender),
            static_cast<int16_t>(owner)};
  }
  static constexpr Tag own(int owner, int token) { return of(owner, owner, token, 0); }
  static constexpr Tag none() { return of(-1, 0, 0, 0); }
};

struct Mailbox {
  uint64_t posted[kMaxPeers];  // n: p's header, counts and small batch for operation n are here.
  uint64_t address_posted[kMaxPeers];  // n: so is its offer.
  uint64_t credit[kMaxPeers];   // n: p has finished n, so its slot may be written for n + slots.
  uint64_t relayed[kMaxPeers];  // n: the headers and counts of the ranks that p carries are here.
  uint64_t voted[kMaxPeers];    // 2n: p relays combine n in its receive half. 2n + 1: or at once.
  // A channel's `filled` goes one past its last round where `close_rounds` follows.
  uint64_t filled[kMaxChannels][kMaxPeers];   // round_epoch: p's channel has produced that round,
  uint64_t drained[kMaxChannels][kMaxPeers];  // or consumed it.
  Header header[kMaxPeers];
  OutputAddress output_address[kMaxPeers];
};

constexpr uint64_t round_epoch(uint64_t sequence, int round) {
  return sequence * (kMaxTokens + 1) + round + 1;
}

// Where an operation stands in the order of all operations.
struct alignas(16) Sequence {
  uint64_t number;
  int32_t buffer;
  uint32_t claim;  // In a ticket: the launch that may take it up next. See Context.
};

// For operations between steps: eager ones, captured ones, and a whole call of two launches.
inline constexpr int kTickets = 2 * kMaxInFlight + 1;

// Which places hold which expert.
struct Placement {
  int64_t hash;  // A fingerprint of the table, or 0 when expert e simply has place e.
  int32_t experts_per_rank;
  int32_t experts;  // One of these that has no place is lost, and its slots go nowhere.
  int16_t first[kMaxPhysicalExperts + 1];  // Expert e has places[first[e] ... first[e + 1]).
  int16_t physical_experts[kMaxPhysicalExperts];
  int16_t expert[kMaxPhysicalExperts];  // By place.
};

// A rank's heap, as this rank maps it.
struct PeerHeap {
  std::byte* data;
  int64_t bytes;
};

// The part of a rank's state that a recovery replaces.
struct Progress {
  Sequence next;
  uint64_t finished;     // Operations, counted as the sequence is.
  uint64_t credit_owed;  // For the operation before `next`.
  uint64_t generation;   // From 1. Each recovery raises it.
  uint64_t halted;       // The generation in which this rank last gave up,
  uint64_t announced;    // and in which it last told its peers so.
  Fault fault;           // Why.
};

// Private to a rank. It is on the device, so that a graph's replays advance it too.
struct State {
  Progress progress;
  uint32_t arrived[2];  // CTAs that have reached the end of each half.
  uint64_t ops_listed;  // As in Report.
  uint64_t commands;    // Given to the proxy.
  Sequence tickets[kTickets];

  PeerHeap heap[kMaxPeers];
  uint64_t link_bytes[2][kMaxPeers];  // Written, read.
  // Of a small batch, only the low-latency schedule writes planned[0], and it has no partial
  // counts.
  uint64_t planned[kMaxPlanners];               // n: that planner's part of operation n is counted,
  int32_t partial[kMaxPlanners][kMaxBins + 1];  // here, followed by its first bad slot.
  uint64_t load[kMaxPhysicalExperts];
  Placement placement;
  uint64_t general_ctas;  // CTAs that have run the general intranode schedule, for the tests.
};

struct Control {
  alignas(128) std::byte bell[128];  // The CPU back end's.
  alignas(128) State state;
  alignas(128) uint64_t halted[kMaxPeers];  // g: p gave up in generation g,
  Fault halt_reason[kMaxPeers];             // for this reason.
};

// From a rank's kernels to its host, in pinned memory.
struct Report {
  uint64_t answered;  // The call that the next five fields are about.
  Fault verdict;
  int64_t rows;
  int64_t arrivals;
  int64_t any_bulk;
  int32_t counts[kMaxPhysicalExperts];
  uint64_t halted;         // g: this rank gave up in generation g,
  Fault fault;             // for this reason.
  uint64_t abort;          // From the host. g: give up in generation g.
  uint64_t lost;           // From the host: 1 + the first rank that was lost.
  uint64_t ops_listed;     // n: the ranks were out of step in operation n,
  uint8_t ops[kMaxRanks];  // and were doing these.
};

struct WindowLayout {
  int32_t mailbox_stride;
  int32_t headers_offset;  // Within a mailbox.
  int64_t shares_offset;
  int64_t share_bytes;

  static constexpr WindowLayout of(int ranks, int buffers, int64_t window_bytes) {
    const int peers = ranks < kMaxPeers ? ranks : kMaxPeers;
    const size_t headers = sizeof(Mailbox) + sizeof(int32_t) * kMaxBins * peers;
    const size_t bytes =
        headers + sizeof(Header) * ranks + sizeof(int32_t) * (kMaxPhysicalExperts + ranks) * peers;
    WindowLayout layout{static_cast<int32_t>(round_up(static_cast<int64_t>(bytes), kCellAlignment)),
                        static_cast<int32_t>(headers), 0,
                        window_bytes / buffers / kCellAlignment * kCellAlignment};
    layout.shares_offset = layout.mailbox_offset(buffers);
    return layout;
  }
  [[nodiscard]] constexpr int32_t mailbox_offset(int buffer) const {
    return static_cast<int32_t>(sizeof(Control)) + buffer * mailbox_stride;
  }
  [[nodiscard]] constexpr int64_t segment_bytes(int buffers) const {
    return shares_offset + buffers * share_bytes;
  }
  // A small dispatch has this much to itself on each rank.
  [[nodiscard]] constexpr int64_t region_bytes(int ranks) const {
    return share_bytes / ranks / kCellAlignment * kCellAlignment;
  }
};

// Rounds of a large batch rotate through this many stages, so that a channel may run a round ahead.
inline constexpr int kStages = 3;

// The window holds a row, followed by its scales, in a cell.
constexpr int64_t scales_in_cell(int64_t row_bytes) { return round_up(row_bytes, 16); }
constexpr int64_t cell_bytes(int64_t row_bytes, int64_t scale_bytes) {
  const int64_t bytes = scales_in_cell(row_bytes) + scale_bytes;
  return bytes > 0 ? round_up(bytes, kCellAlignment) : kCellAlignment;
}
// A dispatched token takes its routes and one cell. Its checksum takes the room of one more route.
constexpr int64_t routes_bytes(int64_t tokens, int topk) {
  return round_up(tokens * topk * int64_t{sizeof(PackedRoute)}, kCellAlignment);
}

}  // namespace ferry
