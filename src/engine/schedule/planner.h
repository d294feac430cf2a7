// Turns a rank's routing into routes and counts. It needs nothing from any peer.
//
// Ordinals come from a stable count, never from racing atomics, so a row's position depends on the
// routing alone.
#pragma once

#include "engine/schedule/rounds.h"

namespace ferry {

template <class Team>
class Planner {
 public:
  static constexpr int kNoBadSlot = INT32_MAX;

  FERRY_SHARED Planner(const Operation<Team>& op, const DispatchCall& call,
                       const DispatchScratch& scratch)
      : op_(op), team_(op.team), call_(call), plan_(call.plan), scratch_(scratch) {}

  [[nodiscard]] FERRY_SHARED int tile() const { return kPlanSlots / plan_.topk; }

  // Puts the place of each slot of `tokens` in keys[], with -1 for an unused or bad one.
  FERRY_SHARED void resolve(Span tokens) const {
    DispatchScratch::Fixed& fixed = *scratch_.fixed;
    const Placement& placement = op_.state().placement;
    team_.each(tokens.count * plan_.topk, [&](int i) {
      const int token = tokens.begin + i / plan_.topk;
      const int slot = i % plan_.topk;
      const bool placed = placement.stamp != 0;
      const int64_t expert = id(token, slot);
      fixed.weights[i] = weight(token, slot);
      int place = -1;
      if (expert >= 0 && expert < call_.num_experts) {
        place = placed ? replica(static_cast<int>(expert), token, slot) : static_cast<int>(expert);
      } else if (expert != -1) {
        team_.min(&fixed.bad_slot, token * plan_.topk + slot);
      }
      fixed.keys[i] = place;
    });
  }

  // Plans part `index` of `planners`. Afterwards scratch.total holds the counts of all tokens up to
  // the end of that part, and `fault` knows their first bad id.
  FERRY_SHARED bool plan(int index, int planners) const {
    const Span tokens = share(plan_.tokens, planners, index);
    team_.each(plan_.bins(), [&](int bin) {
      scratch_.total[bin] = 0;
      if (bin == 0) scratch_.fixed->bad_slot = kNoBadSlot;
    });
    in_pieces(tokens, tile(), [&](Span piece) { route(piece); });
    return planners == 1 || follow_earlier_planners(index, tokens);
  }

  [[nodiscard]] FERRY_SHARED Fault fault() const {
    const Placement& placement = op_.state().placement;
    const int rank = op_.context.rank;
    if (placement.experts_per_rank != plan_.experts_per_rank && placement.stamp != 0) {
      return {Fault::kPlacementWidth, rank, {plan_.experts_per_rank, placement.experts_per_rank}};
    }
    const int bad = scratch_.fixed->bad_slot;
    if (bad == kNoBadSlot) return {};
    const int token = bad / plan_.topk;
    const int slot = bad % plan_.topk;
    return {Fault::kBadExpert, rank, {token, slot, id(token, slot), call_.num_experts}};
  }

 private:
  [[nodiscard]] FERRY_SHARED int64_t id(int token, int slot) const {
    const std::byte* row = call_.ids + token * call_.ids_pitch;
    return call_.wide_ids ? reinterpret_cast<const int64_t*>(row)[slot]
                          : reinterpret_cast<const int32_t*>(row)[slot];
  }
  [[nodiscard]] FERRY_SHARED float weight(int token, int slot) const {
    if (call_.weights == nullptr) return 1.0F;
    return reinterpret_cast<const float*>(call_.weights + token * call_.weights_pitch)[slot];
  }

  // The choice follows from the token's own routing, so that its result does not depend on the
  // batch around it.
  [[nodiscard]] FERRY_SHARED int replica(int expert, int token, int slot) const {
    const Placement& placement = op_.state().placement;
    // A graph may have been captured for another width. `fault` reports that.
    if (placement.experts_per_rank != plan_.experts_per_rank) return -1;
    const int first = placement.first[expert];
    const int replicas = placement.first[expert + 1] - first;
    if (replicas <= 1) return replicas == 1 ? placement.places[first] : -1;
    uint32_t hash = 0;
    for (int k = 0; k < plan_.topk; ++k) {
      hash = mix(hash + static_cast<uint32_t>(id(token, k)));
      if (call_.weights != nullptr) hash = mix(hash + std::bit_cast<uint32_t>(weight(token, k)));
    }
    return placement.places[first + mix(hash + slot) % replicas];
  }

  FERRY_SHARED void route(Span tokens) const {
    DispatchScratch::Fixed& fixed = *scratch_.fixed;
    const int slots = tokens.count * plan_.topk;
    resolve(tokens);

    // Compare each slot with its token's other slots.
    team_.each(slots, [&](int i) {
      const int slot = i % plan_.topk;
      const int* siblings = fixed.keys + i - slot;
      const bool used = siblings[slot] >= 0;
      const int rank = used ? plan_.rank_of(siblings[slot]) : plan_.ranks;
      const int lowest = rank * plan_.experts_per_rank;
      int lead = slot;
      int before = 0;
      int member = 0;
      int members = 0;
      for (int k = plan_.topk - 1; k >= 0; --k) {
        const int place = siblings[k] >= 0 ? siblings[k] : plan_.places();
        const bool same = place >= lowest && place < lowest + plan_.experts_per_rank;
        before += place < lowest ? 1 : 0;
        members += same ? 1 : 0;
        member += same && k < slot ? 1 : 0;
        lead = same ? k : lead;
      }
      fixed.planner.kin[i] = {static_cast<uint8_t>(lead), static_cast<uint8_t>(before + member),
                              static_cast<uint8_t>(member), static_cast<uint8_t>(members - 1)};
      fixed.keys[slots + i] = used && member == 0 ? plan_.places() + rank : -1;
    });

    int32_t* numbers = fixed.planner.numbers;
    team_.number(fixed.keys, 2 * slots, scratch_.total, plan_.bins(), numbers);

    team_.each(slots, [&](int i) {
      const auto kin = fixed.planner.kin[i];
      Route route{
          0,          0,         kin.order, fixed.weights[i], static_cast<int16_t>(fixed.keys[i]),
          kin.member, kin.others};
      if (route.place >= 0) {
        route.ordinal = numbers[i];
        route.arrival = numbers[slots + i - i % plan_.topk + kin.lead];
      }
      plan_.routes(tokens.begin)[i] = route;
    });
  }

  // Each planner numbered its part from zero. This adds the counts of the parts before it.
  FERRY_SHARED bool follow_earlier_planners(int index, Span tokens) const {
    State& state = op_.state();
    const int bins = plan_.bins();
    int32_t& bad_slot = scratch_.fixed->bad_slot;
    team_.each(bins + 1, [&](int bin) {
      state.partial[index][bin] = bin < bins ? scratch_.total[bin] : bad_slot;
    });
    team_.spread(
        1, [&](int) { team_.release(op_.context.rank, state.planned[index], op_.sequence()); });
    if (!op_.wait(state.planned, index, op_.sequence(), /*own_teams=*/true)) return false;

    team_.spread(index, [&](int other) { team_.min(&bad_slot, state.partial[other][bins]); });
    team_.each(bins, [&](int bin) {
      int earlier = 0;
      for (int other = 0; other < index; ++other) earlier += state.partial[other][bin];
      scratch_.base[bin] = earlier;
      scratch_.total[bin] += earlier;
    });
    team_.each(index == 0 ? 0 : tokens.count * plan_.topk, [&](int i) {
      Route route = plan_.routes(tokens.begin)[i];
      if (route.place < 0) return;
      route.ordinal += scratch_.base[route.place];
      route.arrival += scratch_.base[plan_.places() + plan_.rank_of(route.place)];
      plan_.routes(tokens.begin)[i] = route;
    });
    return true;
  }

  const Operation<Team>& op_;
  Team& team_;
  const DispatchCall& call_;
  const Plan& plan_;
  const DispatchScratch& scratch_;
};

}  // namespace ferry
