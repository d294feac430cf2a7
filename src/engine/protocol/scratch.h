// How a CTA's scratch memory is divided. It is shared memory on CUDA.
#pragma once

#include "core/runs.h"
#include "engine/protocol/args.h"

namespace ferry {

// The most top-k slots that the planner takes at a time, and the most rows in one scatter.
inline constexpr int kPlanSlots = 1024;
inline constexpr int kScatterRows = 256;

// The most tokens that the low-latency schedule plans at a time, and the most bins that it takes.
inline constexpr int kLowLatencyTokens = 128;
inline constexpr int kLowLatencyBins = 1024;

// Which of those tokens have a slot in a bin.
struct alignas(16) TokenSet {
  uint32_t words[kLowLatencyTokens / 32];

  // Returns false if the token was in the set already.
  template <class Cta>
  FERRY_DEVICE_FN bool insert(const Cta& cta, unsigned token) {
    const uint32_t bit = 1U << token % 32;
    return (cta.set_bits(&words[token / 32], bit) & bit) == 0;
  }
  [[nodiscard]] constexpr bool has(unsigned token) const {
    return (words[token / 32] >> token % 32 & 1) != 0;
  }
  [[nodiscard]] FERRY_DEVICE_FN int count_before(int token) const {
    int count = 0;
    for (const uint32_t word : words) {
      count += count_bits(token >= 32 ? word : token > 0 ? word << (32 - token) : 0);
      token -= 32;
    }
    return count;
  }
};

// Hands out consecutive arrays. With a null base it only measures.
class BumpAllocator {
 public:
  FERRY_HOST_DEVICE explicit BumpAllocator(std::byte* base) : base_(base) {}

  template <class T>
  FERRY_HOST_DEVICE T* take(int count = 1) {
    const int offset = used_;
    used_ += (count * static_cast<int>(sizeof(T)) + 15) & ~15;
#ifndef FERRY_ON_GPU
    if (base_ == nullptr) return nullptr;
#endif
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): only the host measures.
    return reinterpret_cast<T*>(base_ + offset);
  }
  [[nodiscard]] FERRY_HOST_DEVICE int used() const { return used_; }

 private:
  std::byte* base_;
  int used_ = 0;
};

// What a CTA has found out about an operation. Threads only ever raise these, so they need no
// order.
struct Summary {
  int32_t failed;
  int32_t overflowed;          // Some rank has too many rows.
  int32_t longest_small;       // The most tokens that any rank with a small batch has.
  int32_t longest_large;       // The same for large batches, and 0 if there is none.
  int32_t any_pushes;          // Combine: some rank pushes rows.
  int32_t any_zero_copy_peer;  // Combine: some other rank's input is read in place.
  int32_t any_unaligned_peer;  // Combine: some such input is not in whole vectors.
  int32_t spare_channels;      // kMaxChannels, less the fewest channels that any peer offers.

  [[nodiscard]] constexpr int channels() const { return kMaxChannels - spare_channels; }
};

// What every operation keeps. It comes first, so that its addresses are constants.
struct OperationScratch {
  Fault verdict;
  Summary summary;
  bool earlier_finished;  // All of this rank's operations before this one have finished.
  bool later_begun;       // A later operation has been posted.
  bool credit_owed;
  int32_t moved[2][kMaxPeers];   // Rows written to, and read from, each peer.
  Span spans[kMaxPeers];         // A run of tokens or arrivals for each peer.
  int32_t first[kMaxPeers + 1];  // Each source's first arrival.
  PeakLoad peak;                 // Between nodes, what a dispatch finds for its plan.
  int32_t listed;                // The length of a list that threads append to.
  Sequence sequence;             // The low-latency schedule leaves it here for all threads.
};

// Where a slot lies among its token's slots. The last three fields are those of its Route.
struct alignas(4) SlotOrder {
  uint8_t slot, order, index_on_rank, others_on_rank;
};

struct DispatchScratch {
  struct Fixed {
    union {
      struct {
        int32_t keys[2 * kPlanSlots];
        int32_t numbers[2 * kPlanSlots];
        uint32_t sorts[kPlanSlots];  // Each slot's sort_key.
        float weights[kPlanSlots];
        SlotOrder slot_order[kPlanSlots];
      } planner;
      struct {
        RowRef to[kTableEntries];
        // In the rank layout, each entry's column of the top-k as this rank shows it.
        float weights[kTableEntries];
        int16_t ids[kTableEntries];
      } table;
      struct {
        TokenSet tokens[kLowLatencyBins];
        uint32_t sorts[kPlanSlots];
        float weights[kPlanSlots];
        int16_t physical_experts[kPlanSlots];
        int64_t placement_hash;
      } low_latency;
      Copy copies[kMaxPreloads];
    };
    RowRef from[kScatterRows];
    int32_t rows[kScatterRows];  // In the rank layout, each job's row of the output, or -1.
    int32_t bad_slot;

    PackedRoute* routes[kMaxPeers];  // Where each source's routes lie in a window.
  };

  // On one node, `peers` and `relay_indices` are both the number of ranks.
  FERRY_HOST_DEVICE DispatchScratch(BumpAllocator allocator, const DispatchCall& call, int peers,
                                    int relay_indices)
      : common(allocator.take<OperationScratch>()),
        fixed(allocator.take<Fixed>()),
        headers(allocator.take<Header>(peers)),
        regions(allocator.take<Region>(2 * peers + 1)),
        rows(allocator.take<int64_t>(call.plan.ranks)),
        total(allocator.take<int32_t>(call.plan.bins())),
        base(allocator.take<int32_t>(call.plan.bins())),
        incoming(allocator.take<int32_t>(relay_indices * call.plan.experts_per_rank)),
        start(allocator.take<int64_t>(call.plan.physical_experts())),
        landed(allocator.take<int32_t>(call.verify ? kTableEntries : 0)),
        bytes(allocator.used()) {}

  OperationScratch* common;
  Fixed* fixed;
  Header* headers;
  Region* regions;    // Each peer's destination, then each peer's window, then x.
  int64_t* rows;      // How many rows each rank receives.
  int32_t* total;     // For each bin, the planner's counter, and later the whole group's sum.
  int32_t* base;      // For each bin, the first row that this rank's slots have.
  int32_t* incoming;  // For each source and local expert, the rows that earlier sources have there.
  int64_t* start;     // Each physical expert's first row in its rank's output.
  int32_t* landed;    // For each entry of a copy list, the output row to verify, or -1.
  int bytes;
};

struct CombineScratch {
  // A rank, as the owner of the tokens that are being returned.
  struct Owner {
    std::byte* cells;
    Span due;  // The tokens that those cells are for.
    int32_t tokens;
    int32_t end_arrival;
    int32_t taken;  // How many of its arrivals the last round took.
  };
  struct Input {
    CombineCall::Rows at;  // Null if the peer's input cannot be read in place.
    int64_t rows;
  };
  struct Fixed {
    union {
      Term terms[kTableEntries];
      Copy copies[kMaxPreloads];
    };
    std::byte* to[kTableEntries];
    int64_t plan_id;
    Owner owners[kMaxPeers];
    Input inputs[kMaxPeers];
  };

  FERRY_HOST_DEVICE CombineScratch(BumpAllocator allocator, const CombineCall& call, int peers,
                                   int bins)
      : common(allocator.take<OperationScratch>()),
        fixed(allocator.take<Fixed>()),
        headers(allocator.take<Header>(peers)),
        base(allocator.take<int32_t>(bins)),
        tags(allocator.take<Tag>(call.verify ? kTableEntries : 0)),
        input_rows(allocator.take<int32_t>(call.columns > 0 ? kTableEntries : 0)),
        bytes(allocator.used()) {}

  OperationScratch* common;
  Fixed* fixed;
  Header* headers;
  int32_t* base;
  Tag* tags;
  int32_t* input_rows;  // For each term, its row of this rank's input, or -1 if it is in a cell.
  int bytes;
};

struct ControlScratch {
  FERRY_HOST_DEVICE ControlScratch(BumpAllocator allocator, int peers)
      : common(allocator.take<OperationScratch>()),
        headers(allocator.take<Header>(peers)),
        bytes(allocator.used()) {}

  OperationScratch* common;
  Header* headers;
  int bytes;
};

// ---- Between nodes, MapScratch comes before one of the above, and the others after it ----

// A copy of the parts of the RelayMap that are in use. Every round starts with a chain of look-ups
// in it, and a GPU's first-level cache would lose the original at each acquire.
struct MapScratch {
  FERRY_HOST_DEVICE MapScratch(BumpAllocator allocator, const Context& context)
      : node(allocator.take<int16_t>(context.ranks)),
        relay_index(allocator.take<int16_t>(context.ranks)),
        source(allocator.take<int16_t>(context.net.waves * context.peers)),
        relay(allocator.take<int16_t>(context.net.nodes)),
        carried(allocator.take<int16_t>(context.net.waves)),
        tokens(allocator.take<int32_t>(context.ranks)),
        bytes(allocator.used()) {}

  int16_t* node;
  int16_t* relay_index;
  int16_t* source;
  int16_t* relay;
  int16_t* carried;
  int32_t* tokens;  // Each rank's tokens in this operation. A dispatch negates a small batch's.
  int bytes;
};

// What Chunks::number works in.
struct ChunkScratch {
  int32_t keys[kPlanSlots];
  int32_t numbers[kPlanSlots];
  int16_t nodes[kPlanSlots];  // The node that each slot goes to.
  int32_t rows[kMaxRanks];    // The rows in each node's chunk.
};

struct ReturnScratch {
  static constexpr int kSearches = 512;
  ChunkScratch chunk;
  union {
    Span arrivals[kSearches];  // For each round and peer, the arrivals that may be in its tile.
    int32_t first[kMaxRanks];  // Before any round: each source's first arrival.
  };
  int64_t plan_id;
  Source end;  // The plan's entry after the last source.
};

// What a relay keeps in a dispatch. A *node bin* is one of this node's physical experts, or after
// those one of its ranks.
struct RelayScratch {
  FERRY_HOST_DEVICE RelayScratch(BumpAllocator allocator, const Context& context,
                                 const DispatchCall& call)
      : bins(context.peers * (call.plan.experts_per_rank + 1)),
        chunk(allocator.take<ChunkScratch>()),
        records(allocator.take<int32_t>(kScatterRows)),
        outgoing(allocator.take<Region>(context.net.nodes + 1)),
        first(allocator.take<int32_t>(context.ranks + 1)),
        total(allocator.take<int32_t>(bins)),
        start(allocator.take<int64_t>(bins)),
        base(allocator.take<int32_t>(context.net.waves * bins)),
        bytes(allocator.used()) {}

  int bins;
  ChunkScratch* chunk;
  int32_t* records;  // For each token of a tile, its record in the chunk that came, or -1.
  Region* outgoing;  // For each node, the chunk or the message that goes there, and then x.
  int32_t* first;    // Each source's first arrival, by its rank.
  int32_t* total;    // As in DispatchScratch, but by node bin.
  int64_t* start;
  int32_t* base;  // As in DispatchScratch, but by wave and node bin.
  int bytes;
};

FERRY_HOST_DEVICE inline int map_bytes(const Context& context) {
  return MapScratch(BumpAllocator(nullptr), context).bytes;
}
inline int scratch_bytes(const Context& context, const DispatchCall& call) {
  const BumpAllocator none(nullptr);
  if (!context.internode()) return DispatchScratch(none, call, context.ranks, context.ranks).bytes;
  return map_bytes(context) +
         DispatchScratch(none, call, context.peers, context.net.waves * context.peers).bytes +
         RelayScratch(none, context, call).bytes;
}
inline int scratch_bytes(const Context& context, const CombineCall& call) {
  const BumpAllocator none(nullptr);
  if (!context.internode())
    return CombineScratch(none, call, context.ranks, call.plan.bins()).bytes;
  return map_bytes(context) + CombineScratch(none, call, context.peers, 0).bytes +
         static_cast<int>(sizeof(ReturnScratch));
}
inline int scratch_bytes(const Context& context, const ControlCall& /*call*/) {
  return map_bytes(context) + ControlScratch(BumpAllocator(nullptr), context.peers).bytes;
}

}  // namespace ferry
