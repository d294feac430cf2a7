// The memory through which the ranks of one node talk. network.h has what goes between nodes.
//
// Each rank has one window segment, which all its peers map:
//
//   Control | a mailbox for each buffer | the window: a share for each buffer
//   mailbox = Mailbox | counts [peers][kMaxBins] | Header [ranks] | node counts [ranks][node bins]
//
// A *rank* is numbered in its group, and a *peer* in its node. On one node the two are the same,
// and the last two parts of a mailbox are unused.
//
// There is one buffer more than there may be operations in flight, and operation n uses buffer n %
// buffers. Entry [p] of any array is written by peer p alone. Every flag is an *epoch*: it only
// rises, and nothing ever clears it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/limits.h"

namespace ferry {

// Raise this with any change to what ranks write to each other. Ranks of different versions refuse
// to form a group.
inline constexpr uint32_t kProtocolVersion = 8;

// A dispatch counts into *bins*: first its top-k slots for each physical expert, and then its
// tokens for each rank.
inline constexpr int kMaxBins = kMaxPhysicalExperts + kMaxRanks;
// The most CTAs that share the planning of one batch.
inline constexpr int kMaxPlanners = 16;
inline constexpr int64_t kCellAlignment = 128;

// Why an operation failed. The comment beside a code lists what `value` holds, and
// ops/fault_text.cpp turns that into the message.
struct Fault {
  enum Code : int64_t {
    kNone,
    kRefused,         // index of the rank's error text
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
    kAbandoned,       // index of the rank's error text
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
  int64_t op;  // The kind of operation, filled in when a rank halts.
};

// What must be equal on all ranks for an operation to go ahead.
struct Shape {
  enum Field : int {
    kOp,
    kLayout,
    kRules,  // Rules::code(), with ferry_rules::max_tokens from bit 32.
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
    kPlan,       // The id of the plan that is being reused, or 0 for new routing.
    kPlacement,  // The placement table's hash.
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

// What a rank tells every other at the start of an operation.
struct Header {
  Shape shape;
  int64_t tokens;
  int64_t capacity;  // Negative for none.
  int64_t small;     // Dispatch: the batch is small, and its rows were sent with this header.
  // This rank's host is waiting for the result. An error halts the group unless that holds on all
  // ranks.
  int64_t host_waits;
  int64_t alone;       // No other operation of this rank is in flight before this one ends.
  HeapRows zero_copy;  // Combine: where the input lies, if peers may read it in place.
  Fault fault;
};
inline constexpr int kHeaderWords = sizeof(Header) / sizeof(int64_t);

// Where a dispatch's output lies. It follows the header, because the counts may decide it.
struct OutputAddress {
  HeapRows data;
  int64_t scales_offset;
};

// One top-k slot of one token, as the token's owner planned it.
struct Route {
  // The slot's position among the owner's slots for the same physical expert. Rules::by_mask gives
  // this field another use.
  int32_t ordinal;
  int32_t arrival;  // The token's position among the owner's tokens that go to the same rank.
  int32_t order;    // The slot's position in the token's grouped sum. Unused slots come last.
  float weight;
  int32_t physical_id;  // rank x experts_per_rank + local expert, or negative for an unused slot.
  // The slot's position among the token's slots on the same rank. The one at 0 is the *lead* slot,
  // which carries the row there.
  int32_t index_on_rank;
  int32_t others_on_rank;  // How many other slots the token has on that rank.
};

// A Route as it lies in memory. Whole words make it one load on a GPU, where bit fields take five.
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
  // The physical id if this is a lead slot. For any other slot, it is a number that no rank holds.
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
  uint32_t arrival_;  // `arrival` in 24 bits, then `order`.
  float weight_;
  uint32_t physical_id_;  // `physical_id` in 16 bits, then index_on_rank and others_on_rank.
};
static_assert(sizeof(PackedRoute) == 16 && kMaxTokens < 1 << 24 && kMaxTopk <= 256);

// Identifies the row that a checksum is for.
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

// What a rank's peers tell it in one buffer. Each comment says what it means for entry [p] to have
// reached the value n.
struct Mailbox {
  uint64_t posted[kMaxPeers];  // p's header, counts and small batch for operation n are here.
  uint64_t address_posted[kMaxPeers];  // p's output_address for operation n is here.
  // p has finished operation n, so this buffer of p's may be used for n + buffers.
  uint64_t credit[kMaxPeers];
  uint64_t relayed[kMaxPeers];  // The headers and counts of the ranks that p carries are here.
  // 2n: p will relay combine n in its receive half. 2n + 1: p can relay it in its send half.
  uint64_t voted[kMaxPeers];
  // These two hold a round_epoch. Where `close_rounds` follows, `filled` goes one past the last
  // round.
  uint64_t filled[kMaxChannels][kMaxPeers];   // That channel of p has produced the round.
  uint64_t drained[kMaxChannels][kMaxPeers];  // That channel of p has consumed the round.
  Header header[kMaxPeers];
  OutputAddress output_address[kMaxPeers];
};

// An epoch for each round of each operation, which rises with both.
constexpr uint64_t round_epoch(uint64_t sequence, int round) {
  return sequence * (kMaxTokens + 1) + round + 1;
}

// An operation's number in the order of all operations, and the buffer that follows from it.
struct alignas(16) Sequence {
  uint64_t number;
  int32_t buffer;
  // In a ticket, this must match the Context::claim of the launch that goes on with the operation.
  uint32_t claim;
};

// A *ticket* keeps an operation's Sequence from one of its launches to the next. Eager and captured
// operations have kMaxInFlight each, and the last serves a whole internode call, which takes two
// launches.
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
  uint64_t generation;   // Starts at 1, and each recovery raises it.
  uint64_t halted;       // The last generation in which this rank halted.
  uint64_t announced;    // The last generation in which it told its peers that it had.
  Fault fault;           // Why it halted.
};

// A rank's own state. It is on the device, so that a graph's replays advance it too.
struct State {
  Progress progress;
  uint32_t arrived[2];  // How many CTAs have ended the send half, and the receive half.
  uint64_t ops_listed;  // Lets just one CTA fill Report::ops.
  uint64_t commands;    // How many commands the proxy has been given.
  Sequence tickets[kTickets];

  PeerHeap heap[kMaxPeers];
  uint64_t link_bytes[2][kMaxPeers];  // The bytes written to each peer, and the bytes read from it.
  // planned[i] = n says that partial[i] holds planner i's counts for operation n, followed by its
  // first bad slot. A small batch has no partial counts. There, planned[0] = n says that the
  // low-latency schedule planned the batch.
  uint64_t planned[kMaxPlanners];
  int32_t partial[kMaxPlanners][kMaxBins + 1];
  // The rows that the whole group has sent to each logical expert.
  uint64_t load[kMaxPhysicalExperts];
  Placement placement;
  // How many CTAs have run the general intranode schedule. It shows that an operation missed the
  // low-latency one, at no cost to those that do not.
  uint64_t general_ctas;
};

struct Control {
  alignas(128) std::byte bell[128];  // Where the CPU back end's threads sleep.
  alignas(128) State state;
  alignas(128) uint64_t halted[kMaxPeers];  // The last generation in which each peer halted.
  Fault halt_reason[kMaxPeers];             // Why it did.
};

// What a rank's kernels and its host tell each other, in pinned memory.
struct Report {
  uint64_t answered;  // The Context::call that the fields from `verdict` to `counts` answer.
  Fault verdict;
  int64_t rows;
  int64_t arrivals;
  int64_t any_bulk;
  int32_t counts[kMaxPhysicalExperts];
  uint64_t halted;         // The last generation in which this rank halted.
  Fault fault;             // Why it did.
  uint64_t abort;          // From the host: the generation in which waits must give up.
  uint64_t lost;           // From the host: 1 + the first rank that was lost.
  uint64_t ops_listed;     // The last operation in which the ranks were out of step.
  uint8_t ops[kMaxRanks];  // What each rank was doing then.
};

struct WindowLayout {
  int32_t mailbox_stride;
  int32_t headers_offset;  // Where a mailbox's Header [ranks] begins.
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
  // In a small dispatch, each source has a region of this size in every rank's share.
  [[nodiscard]] constexpr int64_t region_bytes(int ranks) const {
    return share_bytes / ranks / kCellAlignment * kCellAlignment;
  }
};

// Rounds of a large batch rotate through this many stages, so that a channel may run a round ahead.
inline constexpr int kStages = 3;

// A *cell* is the room for one row in a window. The row's scales follow it there.
constexpr int64_t scales_in_cell(int64_t row_bytes) { return round_up(row_bytes, 16); }
constexpr int64_t cell_bytes(int64_t row_bytes, int64_t scale_bytes) {
  const int64_t bytes = scales_in_cell(row_bytes) + scale_bytes;
  return bytes > 0 ? round_up(bytes, kCellAlignment) : kCellAlignment;
}
// A dispatched token takes its routes and one cell. A checksum takes the room of one more route.
constexpr int64_t routes_bytes(int64_t tokens, int topk) {
  return round_up(tokens * topk * int64_t{sizeof(PackedRoute)}, kCellAlignment);
}

}  // namespace ferry
