// The local kernel: work on a routing or a plan that takes no sequence number and touches no peer.
// Each `fill` is one kind of launch.
#pragma once

#include <cmath>

#include "core/runs.h"
#include "engine/kernels/local/expert_gradients.h"
#include "engine/kernels/local/gradients.h"
#include "engine/kernels/local/masks.h"
#include "engine/kernels/local/route_maps.h"
#include "engine/kernels/local/slot_gather.h"
#include "engine/kernels/used_rows.h"
#include "engine/protocol/local_args.h"

namespace ferry {

// Counts a routing's tokens for each expert, rank and block. One CTA runs this, with a thread for
// each token.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const RoutingTables& tables) {
  const int experts = tables.per_expert.rows;
  const int ranks = tables.per_rank.rows;
  const int blocks = tables.per_block.rows;
  const int width = ceil_div(experts, ranks);
  auto* per_expert = reinterpret_cast<int32_t*>(cta.scratch());
  int32_t* per_rank = per_expert + experts;
  int32_t* per_block = per_rank + ranks;
  cta.for_each_sync(experts + ranks + blocks, [&](int i) { per_expert[i] = 0; });
  cta.for_each_sync(tables.ids.rows, [&](int token) {
    const auto load = [&](int slot) { return tables.ids.id(token, slot, tables.wide_ids); };
    int last_block = -1;
    for (int first = 0; first < ranks; first += 64) {
      uint64_t wanted = 0;
      repeat_loaded(tables.ids.columns, load, [&](int /*slot*/, int64_t id) {
        const int expert = below(id, experts) ? static_cast<int>(id) : -1;
        const int bit = expert < 0 ? -1 : small_quotient(expert, width) - first;
        if (bit < 0 || bit >= 64) return;
        wanted |= uint64_t{1} << bit;
        cta.add(&per_expert[expert], 1);
      });
      for (int rank = first; rank < std::min(ranks, first + 64); ++rank, wanted >>= 1) {
        tables.to_ranks.at<uint8_t>(token, rank) = wanted & 1;
        if ((wanted & 1) == 0) continue;
        cta.add(&per_rank[rank], 1);
        if (blocks == 0 || quotient(rank, tables.block) == last_block) continue;
        last_block = quotient(rank, tables.block);
        cta.add(&per_block[last_block], 1);
      }
    }
  });
  cta.for_each(experts, [&](int i) { tables.per_expert.at(i) = per_expert[i]; });
  constexpr FirstWarp kRankWarps{14};
  cta.for_each_on(kRankWarps, ranks, [&](int i) { tables.per_rank.at(i) = per_rank[i]; });
  constexpr FirstWarp kBlockWarps{12};
  cta.for_each_on(kBlockWarps, blocks, [&](int i) { tables.per_block.at(i) = per_block[i]; });
}

// Writes the entries of the tables that concern one source's arrivals. A captured dispatch's plan
// holds anything until its graph is replayed, so nothing in it becomes an address unchecked.
template <class Cta>
FERRY_DEVICE_FN void describe_source(Cta& cta, const PlanTables& tables, int source) {
  const Plan& plan = tables.plan;
  Span arrivals = plan.arrivals_from(source, source + 1);
  if (arrivals.begin < 0 || arrivals.count < 0 ||
      arrivals.count > plan.arrival_room - arrivals.begin)
    arrivals = {0, 0};
  const int experts = tables.runs.rows;
  const int64_t rows = int64_t{tables.row_tokens.rows} * tables.row_tokens.columns;
  auto* run_first = reinterpret_cast<int32_t*>(cta.scratch());
  int32_t* run_rows = run_first + experts;
  cta.for_each_sync(2 * experts, [&](int i) { run_first[i] = i < experts ? INT32_MAX : 0; });
  cta.for_each_sync(arrivals.count, [&](int i) {
    const int index = arrivals.begin + i;
    const Arrival arrival = plan.arrivals()[index];
    if (index < tables.tokens.rows) {
      tables.tokens.at(index) = source * tables.tokens_per_rank + arrival.token;
    }
    if (index < tables.sources.rows) tables.sources.at(index) = source;
    const bool listed = index < tables.slot_rows.rows;
    for (int k = 0; k < plan.topk && listed; ++k) tables.slot_rows.at(index, k) = -1;
    if (!listed && tables.row_tokens.rows == 0 && experts == 0) return;
    for (int m = 0; m < std::min<int>(arrival.local_slots, plan.width()); ++m) {
      const LocalSlot local_slot = plan.local_slots(index)[m];
      if (local_slot.row < 0 || local_slot.slot < 0 || local_slot.slot >= plan.topk) continue;
      if (listed) tables.slot_rows.at(index, local_slot.slot) = local_slot.row;
      if (local_slot.row < rows) tables.row_tokens.flat(local_slot.row) = arrival.token;
      if (local_slot.row >= int64_t{experts} * tables.capacity) continue;
      const int local = quotient(local_slot.row, tables.capacity);
      cta.min(&run_first[local], local_slot.row - local * tables.capacity);
      cta.add(&run_rows[local], 1);
    }
  });
  cta.for_each_sync(experts, [&](int local) {
    tables.runs.at<int64_t>(local, source) =
        run_rows[local] == 0 ? 0 : int64_t{run_first[local]} << 32 | run_rows[local];
  });
}

// Reads a plan out into the tables that other libraries show. The CTAs take the sources in turn,
// and the last also writes the totals.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const PlanTables& tables) {
  const Plan& plan = tables.plan;
  for (int source = cta.index(); source < plan.ranks; source += cta.count()) {
    describe_source(cta, tables, source);
  }
  if (cta.index() != cta.count() - 1) return;
  cta.for_each(tables.source_ends.rows, [&](int last) {
    int total = 0;
    for (int source = 0; source < plan.ranks; ++source) {
      if (source % tables.source_ends.rows <= last)
        total += plan.arrivals_from(source, source + 1).count;
    }
    tables.source_ends.at(last) = total;
  });
  constexpr FirstWarp kExpertEndWarps{14};
  cta.for_each_on(kExpertEndWarps, tables.expert_ends.rows, [&](int local) {
    int64_t end = 0;
    for (int earlier = 0; earlier <= local; ++earlier) {
      const int count = tables.counts.at(earlier);
      const bool padded = count > 0 && (earlier < local || plan.by_rank());
      end +=
          padded ? (quotient(count - 1, tables.alignment) + int64_t{1}) * tables.alignment : count;
    }
    tables.expert_ends.at(local) = static_cast<int32_t>(end);
  });
  constexpr FirstWarp kTotalWarps{12};
  cta.for_each_on(kTotalWarps, tables.totals.rows,
                  [&](int local) { tables.totals.at<uint32_t>(local) += tables.counts.at(local); });
}

// Keeps, for each row, the values of the top-k slots that it stands for, and zeroes the others.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const OwnSlots& tables) {
  const Plan& plan = tables.plan;
  const int columns = tables.out.columns;
  const Span all = plan.arrivals_from(0, plan.ranks);
  in_pieces(split(all.count, cta.count(), cta.index()), 1 << 20, [&](Span piece) {
    cta.for_each(piece.count * columns, [&](int i) {
      const int index = piece.begin + quotient(i, columns);
      const int k = i - quotient(i, columns) * columns;
      if (plan.by_rank()) {
        const bool own = tables.ids.id(index, k, tables.wide_ids) >= 0;
        tables.out.at<float>(index, k) = own ? tables.values.at<float>(index, k) : 0.0F;
        return;
      }
      for (int m = 0; m < plan.arrivals()[index].local_slots; ++m) {
        const LocalSlot local_slot = plan.local_slots(index)[m];
        tables.out.at<float>(local_slot.row, k) =
            local_slot.slot == k ? tables.values.flat<float>(local_slot.row) : 0.0F;
      }
    });
  });
}

FERRY_DEVICE_FN int8_t to_int8(uint16_t bfloat16, float multiplier) {
  const float value = multiplier * std::bit_cast<float>(uint32_t{bfloat16} << 16);
  return std::isnan(value) ? int8_t{0}
                           : static_cast<int8_t>(roundf(std::clamp(value, -127.0F, 127.0F)));
}

// Quantises each expert's rows of the masked layout to int8.
template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const Int8Rows& rows) {
  constexpr int kRun = 16;  // A thread's loads that are in flight together.
  const int hidden = rows.x.columns;
  for (int local = 0; local < rows.counts.rows; ++local) {
    const float multiplier = 127.0F * rows.scales.at<float>(local);
    const int count = std::min(rows.counts.at(local), rows.capacity);
    for (int i = (cta.index() + local) % cta.count(); i < count; i += cta.count()) {
      const int row = local * rows.capacity + i;
      cta.for_each(ceil_div(hidden, kRun), [&](int run) {
        uint16_t values[kRun];
        for (int k = 0; k < kRun; ++k) {
          values[k] = rows.x.at<uint16_t>(row, std::min(run * kRun + k, hidden - 1));
        }
        for (int k = 0; k < kRun; ++k) {
          if (run * kRun + k < hidden)
            rows.out.at<int8_t>(row, run * kRun + k) = to_int8(values[k], multiplier);
        }
      });
    }
  }
}

template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run(Cta& cta, const Context& context, const LocalCall& call) {
  switch (call.kind) {
    case LocalCall::kRouting:
      return fill(cta, call.routing);
    case LocalCall::kPlan:
      return fill(cta, call.plan);
    case LocalCall::kOwnSlots:
      return fill(cta, call.own_slots);
    case LocalCall::kRouteLists:
      return fill(cta, call.route_lists);
    case LocalCall::kSpreadRoutes:
      return fill(cta, call.spread_routes);
    case LocalCall::kArrivalMap:
      return fill(cta, call.arrival_map);
    case LocalCall::kUsedRows:
      return copy_used_rows(cta, call.used_rows);
    case LocalCall::kSlotGather:
      return fill(cta, call.slot_gather);
    case LocalCall::kInt8:
      return fill(cta, call.int8);
    case LocalCall::kDotAndScale:
      return fill(cta, call.weighing);
    case LocalCall::kUnused:
      return fill(cta, call.unused_rows);
    case LocalCall::kBiasGradient:
      return fill(cta, call.bias_gradient);
    case LocalCall::kBiasDots:
      return fill(cta, call.bias_dots);
    case LocalCall::kSlotGradients:
      return fill(cta, call.slot_gradients);
    case LocalCall::kMasks:
      return query_masks(cta, context, call.masks);
    case LocalCall::kBar:
      return bar_peer(cta, context, call.barred);
  }
}

}  // namespace ferry
