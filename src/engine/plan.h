// A plan's two tables. They hold row indices and never an address.
#pragma once

#include "core/primitives.h"
#include "engine/wire.h"

namespace ferry {

struct PlanHead {
  int64_t stamp;  // Names the dispatch, alike on all ranks. 0 if it failed.
  int32_t tokens[kMaxPeers];
  int32_t first_arrival[kMaxPeers + 1];  // By source.
};

// A token that reached this rank. Arrivals are ordered by source, then token.
struct alignas(8) Arrival {
  int32_t token;
  int32_t members;  // Its rows here.
};

// One of an arrival's rows, in slot order.
struct Member {
  int32_t row;
  int32_t slot;
  float weight;
};

// A plan's dimensions, and the way into its tables:
//
//   sent     = PlanHead | counts [bins] | base [bins] | Route [tokens][topk]
//   received = Arrival [arrivals] | Member [arrivals][width]
struct Plan {
  std::byte* sent;
  std::byte* received;
  int32_t tokens;
  int32_t topk;
  int32_t ranks;
  int32_t experts_per_rank;
  int32_t layout;
  int32_t arrival_room;

  [[nodiscard]] constexpr int places() const { return ranks * experts_per_rank; }
  [[nodiscard]] constexpr int bins() const { return places() + ranks; }
  [[nodiscard]] constexpr bool by_rank() const { return layout == FERRY_LAYOUT_RANK; }
  [[nodiscard]] constexpr int width() const { return by_rank() ? 1 : topk; }
  [[nodiscard]] FERRY_ANYWHERE int rank_of(int place) const {
    return quotient(place, experts_per_rank);
  }

  // A slot's row on its rank, given base[]: the first row that this rank's slots have in each bin.
  [[nodiscard]] constexpr int64_t row_of(const Route& route, int rank, const int32_t* base) const {
    return by_rank() ? int64_t{base[places() + rank]} + route.arrival
                     : int64_t{base[route.place]} + route.ordinal;
  }

  static constexpr int64_t kCountsOffset = round_up(sizeof(PlanHead), 16);
  [[nodiscard]] constexpr int64_t routes_offset() const {
    return round_up(kCountsOffset + 2 * int64_t{sizeof(int32_t)} * bins(), 16);
  }
  [[nodiscard]] constexpr int64_t sent_bytes() const {
    return routes_offset() + int64_t{sizeof(Route)} * tokens * topk;
  }
  [[nodiscard]] constexpr int64_t received_bytes() const {
    return (int64_t{sizeof(Arrival)} + int64_t{sizeof(Member)} * width()) * arrival_room;
  }

  [[nodiscard]] FERRY_ANYWHERE PlanHead& head() const { return *reinterpret_cast<PlanHead*>(sent); }
  [[nodiscard]] FERRY_ANYWHERE int32_t* counts() const {
    return reinterpret_cast<int32_t*>(sent + kCountsOffset);
  }
  [[nodiscard]] FERRY_ANYWHERE int32_t* base() const { return counts() + bins(); }
  [[nodiscard]] FERRY_ANYWHERE Route* routes(int token) const {
    return reinterpret_cast<Route*>(sent + routes_offset()) + int64_t{token} * topk;
  }
  [[nodiscard]] FERRY_ANYWHERE Arrival* arrivals() const {
    return reinterpret_cast<Arrival*>(received);
  }
  [[nodiscard]] FERRY_ANYWHERE Member* members(int arrival) const {
    return reinterpret_cast<Member*>(arrivals() + arrival_room) + int64_t{arrival} * width();
  }
};

}  // namespace ferry
