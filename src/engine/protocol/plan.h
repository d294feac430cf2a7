// A plan: what a dispatch worked out, kept for the combine and for later dispatches.
//
// It has two tables. `sent` describes this rank's own tokens, and `received` the tokens that came
// to its experts. They hold row indices and never an address, so a plan outlives its tensors.
#pragma once

#include <algorithm>

#include "core/runs.h"
#include "engine/protocol/window.h"

namespace ferry {

struct PlanHead {
  int64_t id;  // Identifies the dispatch, and is equal on all ranks. It is 0 if that failed.
  // Valid only where `id` is 0: the dispatch ended in an overflow that it flagged.
  int64_t overflowed;
};

// A rank that sent tokens to this one. One more entry at the end holds a packed PeakLoad, and the
// number of arrivals.
struct Source {
  int32_t tokens;
  int32_t first_arrival;
};

// What a combine between nodes must know in order to take the low-latency schedule. It is equal on
// all ranks, and known only if all the batches were small.
struct PeakLoad {
  int rows;       // The most rows that any rank has.
  int on_a_node;  // The most rows that any rank's tokens have on one node.

  static constexpr int kUnknown = 0;
  [[nodiscard]] constexpr int32_t packed() const {
    return std::max(rows, on_a_node) < 0xffff
               ? static_cast<int32_t>(static_cast<uint32_t>(rows + 1) << 16 | on_a_node)
               : kUnknown;
  }
  static constexpr PeakLoad unpacked(int32_t word) {
    return {static_cast<int>(static_cast<uint32_t>(word) >> 16) - 1, word & 0xffff};
  }
};

// A token that reached this rank. Arrivals are ordered by source, then token.
struct alignas(8) Arrival {
  int32_t token;
  int16_t local_slots;  // How many rows it has on this rank.
  int16_t last;         // Its highest slot on this rank, with Rules::by_last_slot.
};

// One of an arrival's top-k slots on this rank, and the row that it has. They are in slot order.
struct LocalSlot {
  int32_t row;
  int32_t slot;
  float weight;
};

// The options that make a plan match another library's rows and sums. ferry_rules describes them.
struct Rules {
  // A mask of ranks decides where tokens go, so each of a token's routes stands for one of its
  // ranks. Independently of that, route k carries column k of the token's top-k: the weight, and
  // the expert in `ordinal`, which the rank layout has no other use for.
  bool by_mask;
  bool all_weights;
  bool by_last_slot;
  int16_t columns;  // The width of topk_idx.
  int16_t block;    // How many consecutive ranks a sum groups together, or 0 to group by node.

  [[nodiscard]] constexpr int64_t code() const {
    return (by_mask ? 1 | columns << 4 : 0) | (all_weights ? 2 : 0) | (by_last_slot ? 4 : 0) |
           block << 16;
  }
  static constexpr Rules of(int64_t code) {
    return {(code & 1) != 0, (code & 2) != 0, (code & 4) != 0,
            static_cast<int16_t>(code >> 4 & 0xfff), static_cast<int16_t>(code >> 16)};
  }
};

// A plan's dimensions, and the way into its tables:
//
//   sent     = PlanHead | Source [ranks + 1] | counts [bins] | base [bins] | routes [tokens][topk]
//              | experts [tokens][topk, padded], except in the rank layout
//   received = Arrival [arrivals] | LocalSlot [arrivals][width]
struct Plan {
  std::byte* sent;
  std::byte* received;
  int32_t tokens;
  int32_t topk;
  int32_t ranks;
  int32_t experts_per_rank;
  int32_t layout;
  int32_t arrival_room;  // How many arrivals `received` can hold.
  Rules rules;

  [[nodiscard]] constexpr int physical_experts() const { return ranks * experts_per_rank; }
  [[nodiscard]] constexpr int bins() const { return physical_experts() + ranks; }
  [[nodiscard]] constexpr bool by_rank() const { return layout == FERRY_LAYOUT_RANK; }
  // The most rows that an arrival has.
  [[nodiscard]] constexpr int width() const { return by_rank() ? 1 : topk; }
  [[nodiscard]] FERRY_HOST_DEVICE int rank_of(int physical_id) const {
    return small_quotient(physical_id, experts_per_rank);
  }

  // The row that a slot has in the output of `rank`. base[bin] is the first row that this rank's
  // slots have in that bin.
  [[nodiscard]] constexpr int64_t row_of(const Route& route, int rank, const int32_t* base) const {
    return by_rank() ? int64_t{base[physical_experts() + rank]} + route.arrival
                     : int64_t{base[route.physical_id]} + route.ordinal;
  }

  [[nodiscard]] constexpr int counts_offset() const {
    return static_cast<int>(sizeof(PlanHead) + sizeof(Source) * (ranks + 1));
  }
  [[nodiscard]] constexpr int routes_offset() const {
    return (counts_offset() + 2 * int{sizeof(int32_t)} * bins() + 15) & ~15;
  }
  [[nodiscard]] constexpr int64_t experts_offset() const {
    return routes_offset() + int64_t{sizeof(PackedRoute)} * tokens * topk;
  }
  // Whole multiples of 16 bytes keep the second table aligned, and the size linear in the tokens.
  [[nodiscard]] constexpr int experts_pitch() const { return by_rank() ? 0 : (topk + 7) & ~7; }
  [[nodiscard]] constexpr int64_t sent_bytes() const {
    return experts_offset() + int64_t{sizeof(int16_t)} * tokens * experts_pitch();
  }
  [[nodiscard]] constexpr int64_t received_bytes() const {
    return (int64_t{sizeof(Arrival)} + int64_t{sizeof(LocalSlot)} * width()) * arrival_room;
  }

  [[nodiscard]] FERRY_HOST_DEVICE PlanHead& head() const {
    return *reinterpret_cast<PlanHead*>(sent);
  }
  // What a call that is given this plan posts, if the plan's id is 0.
  [[nodiscard]] FERRY_HOST_DEVICE Fault fault(int rank) const {
    return {head().overflowed != 0 ? Fault::kOverflowed : Fault::kDeadPlan, rank};
  }
  [[nodiscard]] FERRY_HOST_DEVICE Source* sources() const {
    return reinterpret_cast<Source*>(sent + sizeof(PlanHead));
  }
  [[nodiscard]] FERRY_HOST_DEVICE int32_t* counts() const {
    return reinterpret_cast<int32_t*>(sent + counts_offset());
  }
  [[nodiscard]] FERRY_HOST_DEVICE int32_t* base() const { return counts() + bins(); }
  [[nodiscard]] FERRY_HOST_DEVICE PackedRoute* routes(int token) const {
    return reinterpret_cast<PackedRoute*>(sent + routes_offset()) + int64_t{token} * topk;
  }
  // The ids that the dispatch was given. A route has only the physical id, which a placement table
  // may have chosen.
  [[nodiscard]] FERRY_HOST_DEVICE int16_t* experts(int token) const {
    return reinterpret_cast<int16_t*>(sent + experts_offset()) + int64_t{token} * experts_pitch();
  }
  [[nodiscard]] FERRY_HOST_DEVICE Arrival* arrivals() const {
    return reinterpret_cast<Arrival*>(received);
  }
  [[nodiscard]] FERRY_HOST_DEVICE LocalSlot* local_slots(int arrival) const {
    return reinterpret_cast<LocalSlot*>(arrivals() + arrival_room) + int64_t{arrival} * width();
  }

  // The arrivals from a run of sources. The plan of a dispatch that failed has none.
  [[nodiscard]] FERRY_HOST_DEVICE Span arrivals_from(int first_source, int end_source) const {
    if (head().id == 0) return {0, 0};
    const int first = sources()[first_source].first_arrival;
    return {first, sources()[end_source].first_arrival - first};
  }

  // The first of a source's arrivals that is this token or a later one.
  [[nodiscard]] FERRY_HOST_DEVICE int first_arrival_from(int source, int token) const {
    const int first = sources()[source].first_arrival;
    const int end = sources()[source + 1].first_arrival;
    int low = std::max(first, end - (sources()[source].tokens - token));
    int high = std::min(end, first + token);
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (arrivals()[middle].token < token) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace ferry
