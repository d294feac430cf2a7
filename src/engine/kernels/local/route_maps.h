// Converts between a dense routing, which has a column for each expert, and the top-k form that
// dispatch takes.
#pragma once

#include "core/runs.h"
#include "engine/protocol/local_args.h"

namespace ferry {

// Writes the experts of one token's row of the map to its first slots, and returns their number,
// which may be more than the slots.
FERRY_DEVICE_FN int list_experts(const RouteLists& lists, int token) {
  int found = 0;
  repeat_loaded(
      lists.map.columns, [&](int expert) { return lists.map.at<uint8_t>(token, expert); },
      [&](int expert, uint8_t wanted) {
        if (wanted == 0) return;
        if (found < lists.ids.columns) lists.ids.at(token, found) = expert;
        ++found;
      });
  return found;
}

// An id that does not fit an int32 stays out of range, so that the dispatch refuses it.
FERRY_DEVICE_FN int32_t given_id(const RouteLists& lists, int token, int slot) {
  const int64_t id = lists.id_bytes == 2 ? lists.given_ids.at<int16_t>(token, slot)
                                         : lists.given_ids.id(token, slot, lists.id_bytes == 8);
  return static_cast<int32_t>(std::clamp<int64_t>(id, INT32_MIN, INT32_MAX));
}

// Copies a slot of the given top-k. Of the slots that repeat an expert, the first gets all their
// weights and the others become unused.
FERRY_DEVICE_FN void copy_slot(const RouteLists& lists, int token, int slot) {
  const int32_t id = given_id(lists, token, slot);
  bool first = true;
  float weight = 0;
  const int end = lists.given_weights.rows > 0 ? lists.ids.columns : slot;
  for (int k = 0; k < end && id >= 0; ++k) {
    if (given_id(lists, token, k) != id) continue;
    first = first && k >= slot;
    if (lists.given_weights.rows > 0) weight += lists.given_weights.at<float>(token, k);
  }
  lists.ids.at(token, slot) = first ? id : -1;
  if (lists.given_weights.rows > 0) lists.weights.at<float>(token, slot) = first ? weight : 0;
}

// A thread lists each token's experts, and then a thread completes each slot.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const RouteLists& lists) {
  const int width = lists.ids.columns;
  const bool by_map = lists.map.rows > 0;
  auto* found = reinterpret_cast<int32_t*>(cta.scratch());
  in_pieces(split(lists.ids.rows, cta.count(), cta.index()), kMaxPhysicalExperts, [&](Span piece) {
    cta.for_each_sync(by_map ? piece.count : 0,
                      [&](int i) { found[i] = list_experts(lists, piece.begin + i); });
    cta.for_each_sync(piece.count * width, [&](int i) {
      const int row = quotient(i, width);
      const int token = piece.begin + row;
      const int slot = i - row * width;
      int32_t& id = lists.ids.at(token, slot);
      if (!by_map) {
        copy_slot(lists, token, slot);
      } else if (slot >= found[row]) {
        id = -1;
      } else if (slot == width - 1 && found[row] > width) {
        id = kTooManyRoutes + found[row];
      }
      if (lists.probs.rows == 0) return;
      lists.weights.at<float>(token, slot) =
          below(id, lists.probs.columns) ? lists.probs.at<float>(token, id) : 0.0F;
    });
  });
}

// Puts each slot's value in its expert's column, and zero in the others.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const SpreadRoutes& call) {
  const int experts = call.out.columns;
  const int width = call.ids.columns;
  in_pieces(split(call.ids.rows, cta.count(), cta.index()), kMaxPhysicalExperts, [&](Span piece) {
    cta.for_each_sync(piece.count * experts, [&](int i) {
      const int row = quotient(i, experts);
      call.out.at<float>(piece.begin + row, i - row * experts) = 0;
    });
    cta.for_each(piece.count * width, [&](int i) {
      const int row = quotient(i, width);
      const int token = piece.begin + row;
      const int32_t id = call.ids.at(token, i - row * width);
      if (below(id, experts))
        call.out.at<float>(token, id) = call.values.at<float>(token, i - row * width);
    });
  });
}

// Finds which local experts each arrival has, from where its rows lie.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const ArrivalMap& call) {
  const Plan& plan = call.plan;
  const int experts = call.counts.rows;
  auto* padded = reinterpret_cast<int32_t*>(cta.scratch());
  int32_t* start = padded + experts;
  cta.for_each_sync(experts, [&](int local) {
    const int count = call.counts.at(local);
    padded[local] = count > 0 ? (quotient(count - 1, call.alignment) + 1) * call.alignment : 0;
  });
  cta.for_each_sync(experts, [&](int local) {
    int rows = 0;
    for (int earlier = 0; earlier < local; ++earlier) rows += padded[earlier];
    start[local] = rows;
    if (cta.index() == 0) call.padded_counts.at<int64_t>(local) = padded[local];
  });
  const int arrivals = std::clamp(plan.arrivals_from(0, plan.ranks).count, 0, plan.arrival_room);
  cta.for_each(cta.index() == 0 ? 1 : 0, [&](int) { call.arrivals.at(0) = arrivals; });
  in_pieces(split(arrivals, cta.count(), cta.index()), kMaxPhysicalExperts, [&](Span piece) {
    cta.for_each(piece.count * experts, [&](int i) {
      const int arrival = piece.begin + quotient(i, experts);
      const int local = i - quotient(i, experts) * experts;
      const int slots = std::min<int>(plan.arrivals()[arrival].local_slots, plan.width());
      bool wanted = false;
      for (int k = 0; k < slots; ++k) {
        wanted = wanted || below(plan.local_slots(arrival)[k].row - start[local], padded[local]);
      }
      call.map.at<uint8_t>(arrival, local) = wanted ? 1 : 0;
    });
  });
}

}  // namespace ferry
