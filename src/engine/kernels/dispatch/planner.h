// Turns a rank's top-k into routes and counts. It needs nothing from any peer. For each tile of
// tokens:
//
//   1. load_topk     a thread for each slot finds its physical expert
//   2. sort_slot     each slot finds its position among its token's slots, sorted by rank
//   3. stable_rank   numbers the slots of each physical expert, and the tokens of each rank
//   4. each slot's route is written to the plan
//
// The numbers come from a stable count, never from racing atomics, so a row's position depends on
// the routing alone. A CTA that plans some of the tokens needs the counts of those before them. In
// a small batch it counts them itself, and otherwise it waits for the CTAs that have them.
#pragma once

#include "engine/kernels/dispatch/base.h"
#include "engine/kernels/sync/operation.h"

namespace ferry {

// Sorting a token's slots by this puts each rank's together, and the unused ones last.
constexpr uint32_t sort_key(int rank, int slot) { return rank * kMaxTopk + slot; }

// Where a slot lies among its token's slots, once those are sorted by sort_key. It is at `order`,
// and the slots on its rank are at [begin, end).
struct SortedSlot {
  int rank;
  int slot;
  int order;
  int begin;
  int end;

  // `key` lies among the sort keys of its token.
  static FERRY_DEVICE_FN SortedSlot of(const uint32_t* key, int topk) {
    const unsigned own = *key;
    SortedSlot at{static_cast<int>(own / kMaxTopk), static_cast<int>(own % kMaxTopk), 0, 0, 0};
    const unsigned lowest = sort_key(at.rank, 0);
    const uint32_t* siblings = key - at.slot;
    repeat(topk, [&](int k) {
      at.order += siblings[k] < own ? 1 : 0;
      at.begin += siblings[k] < lowest ? 1 : 0;
      at.end += siblings[k] < lowest + kMaxTopk ? 1 : 0;
    });
    return at;
  }
  [[nodiscard]] constexpr int index_on_rank() const { return order - begin; }
  [[nodiscard]] constexpr int others_on_rank() const { return end - begin - 1; }
};

template <class Cta>
class Planner : DispatchBase {
  static constexpr FirstWarp kClearWarps{12};  // Zero the counters.
  static constexpr FirstWarp kCountWarps{
      14};  // Prefetch the next tile, and count earlier CTAs' slots.
  static constexpr FirstWarp kTopkWarps{10};  // Load the top-k, and find the first bad id.

 public:
  FERRY_DEVICE_FN Planner(const Operation<Cta>& op, const DispatchBase& base)
      : DispatchBase(base), op_(op), cta_(op.cta) {}

  static constexpr int kUnused = -1;
  static constexpr int kBad = -2;

  // The most tokens that it takes at a time.
  [[nodiscard]] FERRY_DEVICE_FN int tile() const {
    return std::min(small_quotient(kPlanSlots, plan_.topk), int{kScatterRows});
  }

  // Starts on the tokens that `plan` will count. A barrier must come between the two.
  FERRY_DEVICE_FN void prepare(Span seen) const {
    load_topk({seen.begin, std::min(seen.count, tile())});
    cta_.for_each_on(kClearWarps, plan_.bins(), [&](int bin) {
      scratch_.total[bin] = 0;
      if (bin == 0) fixed_.bad_slot = kNoBadSlot;
    });
  }

  // Whether something other than the ids decides the physical experts: a mask, or a placement
  // table.
  [[nodiscard]] FERRY_DEVICE_FN bool indirect() const {
    return plan_.rules.by_mask || placement().hash != 0;
  }
  // A slot's physical expert, or kUnused or kBad.
  [[nodiscard]] FERRY_DEVICE_FN int physical_id_of(int token, int slot, bool indirect) const {
    if (indirect && plan_.rules.by_mask) return physical_id_in_mask(token, slot);
    return physical_id_of(id(token, slot), token, slot, indirect);
  }
  [[nodiscard]] FERRY_DEVICE_FN int physical_id_of(int64_t expert, int token, int slot,
                                                   bool indirect) const {
    if (expert < 0 || expert >= call_.num_experts) return expert == -1 ? kUnused : kBad;
    if (indirect) return replica(static_cast<int>(expert), token, slot);
    return expert < plan_.physical_experts() ? static_cast<int>(expert) : kUnused;  // See `fault`.
  }

  FERRY_DEVICE_FN void record_expert(int token, int slot, int physical_id, bool indirect) const {
    plan_.experts(token)[slot] = static_cast<int16_t>(indirect ? id(token, slot) : physical_id);
  }

  // Counts the tokens of `seen` into scratch.total, and routes those from `first_own` on, calling
  // emit(slot of the batch, route) for each.
  template <class Emit>
  FERRY_DEVICE_FN void plan(Span seen, int first_own, Emit emit) const {
    in_pieces(seen, tile(), [&](Span piece) {
      cta_.for_each_on(kCountWarps, 1, [&](int) {
        prefetch({piece.end(), std::min(seen.end() - piece.end(), tile())});
      });
      if (piece.begin != seen.begin) {
        load_topk(piece);
        cta_.barrier();
      }
      const int earlier = std::clamp(first_own - piece.begin, 0, piece.count);
      const Span own{piece.begin + earlier, piece.count - earlier};
      const int skipped = earlier * plan_.topk;
      const int slots = own.count * plan_.topk;
      cta_.for_each_on(kCountWarps, skipped, [&](int i) { count(piece, i); });
      cta_.for_each_sync(slots, [&](int i) { sort_slot(piece, skipped + i, slots); });
      if (slots == 0) return;

      // The keys are the slots' physical experts, followed by the tokens' ranks. The rank layout
      // has no use for ordinals, so there sort_slot has merely counted the first kind.
      const int32_t* keys = fixed_.planner.keys + skipped;
      int32_t* numbers = fixed_.planner.numbers;
      const int first = plan_.by_rank() ? slots : 0;
      cta_.stable_rank(keys + first, 2 * slots - first, scratch_.total, plan_.bins(),
                       numbers + first);
      cta_.for_each_sync(slots, [&](int i) {
        const auto slot_order = fixed_.planner.slot_order[skipped + i];
        const int physical_id = std::max(keys[i], -1);
        Route route{0,
                    0,
                    slot_order.order,
                    fixed_.planner.weights[skipped + i],
                    physical_id,
                    slot_order.index_on_rank,
                    slot_order.others_on_rank};
        if (physical_id >= 0) {
          route.ordinal = plan_.by_rank() ? 0 : numbers[i];
          route.arrival =
              numbers[slots + i - slot_order.slot + slot_order.order - slot_order.index_on_rank];
          if (plan_.rules.by_last_slot) [[unlikely]]
            route.order = order_by_last_slot(skipped + i);
        }
        const int token = own.begin + small_quotient(i, plan_.topk);
        if (plan_.rules.by_mask) [[unlikely]]
          route.ordinal = mask_column_id(token, slot_order.slot);
        if (!plan_.by_rank()) record_expert(token, slot_order.slot, physical_id, indirect());
        const PackedRoute packed(route);
        plan_.routes(own.begin)[i] = packed;
        emit(own.begin * plan_.topk + i, packed);
      });
    });
  }

  // This CTA's part of a small batch, as one of the first `ctas`. It waits for `op` to begin, and
  // then calls `emit` as `plan` does. A reused plan has its routes already, unless its id is 0
  // because its dispatch failed.
  template <class Op, class Emit>
  FERRY_DEVICE_FN bool plan_small(const Op& op, int ctas, int64_t id_or_hash, Emit emit) const {
    const Span tokens = split(plan_.tokens, ctas, cta_.index());
    if (!call_.reuses_plan) prepare({0, tokens.end()});
    if (!op.begin()) return false;
    if (!call_.reuses_plan) plan({0, tokens.end()}, tokens.begin, emit);
    cta_.for_each(call_.reuses_plan && id_or_hash != 0 ? tokens.count * plan_.topk : 0, [&](int i) {
      emit(tokens.begin * plan_.topk + i, plan_.routes(tokens.begin)[i]);
    });
    return true;
  }
  // The same for a large batch, of which this CTA takes `tokens`.
  template <class Op>
  FERRY_DEVICE_FN bool plan_large(const Op& op, int ctas, Span tokens) const {
    if (!call_.reuses_plan) prepare(tokens);
    if (!op.begin()) return false;
    if (call_.reuses_plan) return true;
    plan(tokens, tokens.begin, [](int /*slot*/, PackedRoute /*route*/) {});
    return ctas == 1 || add_earlier_ctas(tokens);
  }

  // Each CTA has numbered its part from zero. This adds the counts of the parts before it.
  FERRY_DEVICE_FN bool add_earlier_ctas(Span tokens) const {
    State& state = op_.state();
    const int index = cta_.index();
    const int bins = plan_.bins();
    cta_.for_each_sync(bins + 1, [&](int bin) {
      state.partial[index][bin] = bin < bins ? scratch_.total[bin] : fixed_.bad_slot;
    });
    // Pairs with the wait just below in this rank's later CTAs, and publishes `partial`.
    cta_.for_each(1, [&](int) { cta_.release_to_ctas(state.planned[index], op_.sequence()); });
    if (!op_.wait(state.planned, index, op_.sequence(), /*own_ctas=*/true)) return false;

    cta_.for_each_on(kTopkWarps, index,
                     [&](int other) { cta_.min(&fixed_.bad_slot, state.partial[other][bins]); });
    cta_.for_each_sync(bins, [&](int bin) {
      int earlier = 0;
      for (int other = 0; other < index; ++other) earlier += state.partial[other][bin];
      scratch_.base[bin] = earlier;
      scratch_.total[bin] += earlier;
    });
    const auto load = [&](int i) { return plan_.routes(tokens.begin)[i]; };
    cta_.for_each_loaded_sync(
        index == 0 ? 0 : tokens.count * plan_.topk, load, [&](int i, PackedRoute packed) {
          Route route = packed.unpacked();
          if (route.physical_id < 0) return;
          if (!plan_.rules.by_mask) route.ordinal += scratch_.base[route.physical_id];
          route.arrival +=
              scratch_.base[plan_.physical_experts() + plan_.rank_of(route.physical_id)];
          plan_.routes(tokens.begin)[i] = PackedRoute(route);
        });
    return true;
  }

  // The id of the plan that is being reused, or else the hash of the placement table.
  [[nodiscard]] FERRY_DEVICE_FN int64_t id_or_hash() const {
    return call_.reuses_plan ? plan_.head().id : placement().hash;
  }

  // Whether the placement table has changed shape since the host sized this call's outputs, as it
  // may have when a graph is replayed.
  [[nodiscard]] FERRY_DEVICE_FN bool wrong_width() const {
    const int64_t width =
        placement().hash != 0 ? placement().experts_per_rank : call_.default_experts_per_rank;
    return width != plan_.experts_per_rank || local_experts_now() != call_.local_experts;
  }

  // The CTA that has counted all the tokens writes the header, and calls post(bin, count).
  template <class Post>
  FERRY_DEVICE_FN void write_counts(int64_t id_or_hash, Post post) const {
    cta_.for_each(plan_.bins(), [&](int bin) {
      const int32_t count = call_.reuses_plan ? plan_.counts()[bin] : own_count(bin);
      if (!call_.reuses_plan) plan_.counts()[bin] = count;
      post(bin, count);
    });
    op_.write_header(call_.header,
                     {call_.reuses_plan ? id_or_hash : 0, call_.reuses_plan ? 0 : id_or_hash});
    if (call_.reuses_plan ? id_or_hash == 0 : fixed_.bad_slot != kNoBadSlot || wrong_width()) {
      op_.write_fault([&] { return fault(); });
    }
  }

 private:
  static constexpr int kNoBadSlot = INT32_MAX;

  [[nodiscard]] FERRY_DEVICE_FN Fault fault() const {
    const int rank = context_.rank;
    if (call_.reuses_plan) return plan_.fault(rank);
    if (wrong_width()) {
      return {Fault::kPlacementWidth, rank, {call_.local_experts, local_experts_now()}};
    }
    const int token = fixed_.bad_slot / plan_.topk;
    const int slot = fixed_.bad_slot % plan_.topk;
    if (plan_.rules.by_mask) return {Fault::kTooManyRanks, rank, {token, plan_.topk}};
    const int64_t expert = id(token, slot);
    const bool known = expert >= 0 && expert < std::min(call_.num_experts, placement().experts);
    return {known ? Fault::kUnflaggedDrop : Fault::kBadExpert,
            rank,
            {token, slot, expert, call_.num_experts}};
  }

  [[nodiscard]] FERRY_DEVICE_FN const Placement& placement() const { return op_.state().placement; }
  [[nodiscard]] FERRY_DEVICE_FN int local_experts_now() const {
    if (placement().hash != 0) return placement().experts_per_rank;
    return call_.default_local_experts;
  }
  [[nodiscard]] FERRY_DEVICE_FN int64_t id(int token, int slot) const {
    return call_.routing.id(token, slot);
  }
  [[nodiscard]] FERRY_DEVICE_FN float weight(int token, int slot) const {
    return slot < plan_.rules.columns ? call_.routing.weight(token, slot) : 1.0F;
  }

  // With a mask, slot r stands for rank r if there are slots enough. With fewer, the token's ranks
  // take them in turn.
  [[nodiscard]] FERRY_DEVICE_FN int physical_id_in_mask(int token, int slot) const {
    const uint8_t* wanted = call_.to_ranks + token * call_.to_ranks_pitch;
    if (plan_.topk >= plan_.ranks) {
      return slot < plan_.ranks && wanted[slot] != 0 ? slot * plan_.experts_per_rank : kUnused;
    }
    int physical_id = kUnused;
    int seen = 0;
    for (int rank = 0; rank < plan_.ranks; ++rank) {
      if (wanted[rank] != 0 && seen++ == slot) physical_id = rank * plan_.experts_per_rank;
    }
    return seen > plan_.topk ? kBad : physical_id;
  }
  [[nodiscard]] FERRY_DEVICE_FN int mask_column_id(int token, int slot) const {
    const int64_t expert = slot < plan_.rules.columns ? id(token, slot) : -1;
    return expert >= 0 && expert < call_.num_experts ? static_cast<int>(expert) : -1;
  }
  [[nodiscard]] FERRY_DEVICE_FN int32_t own_count(int bin) const {
    if (!plan_.rules.by_mask || bin >= plan_.physical_experts()) return scratch_.total[bin];
    return call_.counts != nullptr && bin < call_.num_experts ? std::max(call_.counts[bin], 0) : 0;
  }

  // The position of slot i in the sum, if the token's ranks are sorted by their highest slots.
  [[nodiscard]] FERRY_DEVICE_FN int order_by_last_slot(int i) const {
    const auto own = fixed_.planner.slot_order[i];
    int order = own.index_on_rank;
    for (int k = i - own.slot;; ++k) {
      const auto slot_order = fixed_.planner.slot_order[k];
      if (fixed_.planner.keys[k] < 0 || slot_order.index_on_rank != slot_order.others_on_rank)
        continue;
      if (slot_order.order - slot_order.index_on_rank == own.order - own.index_on_rank)
        return order;
      order += slot_order.others_on_rank + 1;
    }
  }

  // Prefetches these tokens' ids and weights, unless their rows have gaps.
  FERRY_DEVICE_FN void prefetch(Span tokens) const {
    const Routing& routing = call_.routing;
    const auto rows = [&](const std::byte* first, int64_t pitch, int size) {
      const int bytes = plan_.rules.columns * size;
      if (first != nullptr && pitch == bytes)
        cta_.prefetch(first + tokens.begin * pitch, tokens.count * bytes);
    };
    rows(routing.ids, routing.ids_pitch, routing.wide_ids ? 8 : 4);
    rows(routing.weights, routing.weights_pitch, 4);
  }

  // Puts each slot's physical expert in keys[].
  FERRY_DEVICE_FN void load_topk(Span tokens) const {
    cta_.for_each_on(kTopkWarps, tokens.count * plan_.topk, [&](int i) {
      const int row = small_quotient(i, plan_.topk);
      const int token = tokens.begin + row;
      const int slot = i - row * plan_.topk;
      const bool looked_up = indirect();
      const float factor = weight(token, slot);
      const int physical_id = physical_id_of(token, slot, looked_up);
      fixed_.planner.keys[i] = physical_id;
      fixed_.planner.sorts[i] =
          sort_key(physical_id >= 0 ? plan_.rank_of(physical_id) : plan_.ranks, slot);
      fixed_.planner.weights[i] = factor;
    });
  }

  // Picks one of an expert's copies. Hashing the token's index spreads tokens whose routing is
  // equal, and adding the rank spreads ranks whose batches are. Hashing the routing varies the
  // choice from step to step in a tiny batch.
  [[nodiscard]] FERRY_DEVICE_FN int replica(int expert, int token, int slot) const {
    if (placement().experts_per_rank != plan_.experts_per_rank) return kUnused;  // See `fault`.
    const int first = placement().first[expert];
    const int replicas = placement().first[expert + 1] - first;
    if (replicas == 0) return expert < placement().experts && !call_.no_drops ? kUnused : kBad;
    if (replicas == 1) return placement().physical_experts[first];
    uint32_t hash = mix(token);
    for (int k = 0; k < plan_.topk; ++k) {
      hash = mix(hash + static_cast<uint32_t>(id(token, k)));
      if (call_.routing.weights != nullptr)
        hash = mix(hash + std::bit_cast<uint32_t>(weight(token, k)));
    }
    return placement().physical_experts[first + (mix(hash + slot) + context_.rank) % replicas];
  }

  [[nodiscard]] FERRY_DEVICE_FN SortedSlot position(Span piece, int i) const {
    if (fixed_.planner.keys[i] == kBad) cta_.min(&fixed_.bad_slot, piece.begin * plan_.topk + i);
    return SortedSlot::of(&fixed_.planner.sorts[i], plan_.topk);
  }

  // Counts a slot that an earlier CTA plans. Atomics will do, since a sum does not depend on its
  // order.
  FERRY_DEVICE_FN void count(Span piece, int i) const {
    const SortedSlot at = position(piece, i);
    if (at.rank == plan_.ranks) return;
    cta_.add(&scratch_.total[fixed_.planner.keys[i]], 1);
    if (at.order == at.begin) cta_.add(&scratch_.total[plan_.physical_experts() + at.rank], 1);
  }

  // For slot i, one of this CTA's `slots`. It stores the slot's SlotOrder, and for a lead slot the
  // key of its rank, at the slot's sorted position.
  FERRY_DEVICE_FN void sort_slot(Span piece, int i, int slots) const {
    const SortedSlot at = position(piece, i);
    fixed_.planner.slot_order[i] = {static_cast<uint8_t>(at.slot), static_cast<uint8_t>(at.order),
                                    static_cast<uint8_t>(at.index_on_rank()),
                                    static_cast<uint8_t>(at.others_on_rank())};
    const bool used = at.rank != plan_.ranks;
    if (used && plan_.by_rank()) cta_.add(&scratch_.total[fixed_.planner.keys[i]], 1);
    const bool lead = used && at.order == at.begin;
    fixed_.planner.keys[slots + i - at.slot + at.order] =
        lead ? plan_.physical_experts() + at.rank : -1;
  }

  const Operation<Cta>& op_;
  Cta& cta_;
};

}  // namespace ferry
