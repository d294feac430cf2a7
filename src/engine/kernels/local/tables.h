// Local work on a routing or a plan. It takes no turn in the protocol, and touches no peer.
#pragma once

#include <cmath>

#include "core/runs.h"
#include "engine/kernels/local/gradients.h"
#include "engine/protocol/local_args.h"

namespace ferry {

// One team runs this, with a thread for each token.
template <class Team>
FERRY_SHARED void fill(Team& team, const RoutingTables& tables) {
  const int experts = tables.per_expert.rows;
  const int ranks = tables.per_rank.rows;
  const int blocks = tables.per_block.rows;
  const int width = ceil_div(experts, ranks);
  auto* per_expert = reinterpret_cast<int32_t*>(team.scratch());
  int32_t* per_rank = per_expert + experts;
  int32_t* per_block = per_rank + ranks;
  team.each(experts + ranks + blocks, [&](int i) { per_expert[i] = 0; });
  team.each(tables.ids.rows, [&](int token) {
    const auto expert_in = [&](int slot) {
      const int64_t id = tables.ids.id(token, slot, tables.wide_ids);
      return id >= 0 && id < experts ? static_cast<int>(id) : -1;
    };
    int last_block = -1;
    for (int first = 0; first < ranks; first += 64) {
      uint64_t wanted = 0;
      repeat(tables.ids.columns, [&](int slot) {
        const int expert = expert_in(slot);
        const int bit = expert < 0 ? -1 : quotient(expert, width) - first;
        if (bit < 0 || bit >= 64) return;
        wanted |= uint64_t{1} << bit;
        team.add(&per_expert[expert], 1);
      });
      for (int rank = first; rank < std::min(ranks, first + 64); ++rank, wanted >>= 1) {
        tables.to_ranks.at<uint8_t>(token, rank) = wanted & 1;
        if ((wanted & 1) == 0) continue;
        team.add(&per_rank[rank], 1);
        if (blocks == 0 || quotient(rank, tables.block) == last_block) continue;
        last_block = quotient(rank, tables.block);
        team.add(&per_block[last_block], 1);
      }
    }
  });
  team.spread(experts, [&](int i) { tables.per_expert.at(i) = per_expert[i]; });
  team.beside(1, ranks, [&](int i) { tables.per_rank.at(i) = per_rank[i]; });
  team.beside(2, blocks, [&](int i) { tables.per_block.at(i) = per_block[i]; });
}

template <class Team>
FERRY_SHARED void describe_source(Team& team, const PlanTables& tables, int source) {
  const Plan& plan = tables.plan;
  const Span arrivals = plan.arrivals_from(source, source + 1);
  const int experts = tables.runs.rows;
  auto* run_first = reinterpret_cast<int32_t*>(team.scratch());
  int32_t* run_rows = run_first + experts;
  team.each(2 * experts, [&](int i) { run_first[i] = i < experts ? INT32_MAX : 0; });
  team.each(arrivals.count, [&](int i) {
    const int index = arrivals.begin + i;
    const Arrival arrival = plan.arrivals()[index];
    if (index < tables.tokens.rows) {
      tables.tokens.at(index) = source * tables.tokens_per_rank + arrival.token;
    }
    if (index < tables.sources.rows) tables.sources.at(index) = source;
    const bool listed = index < tables.slot_rows.rows;
    for (int k = 0; k < plan.topk && listed; ++k) tables.slot_rows.at(index, k) = -1;
    if (!listed && tables.row_tokens.rows == 0 && experts == 0) return;
    for (int m = 0; m < arrival.members; ++m) {
      const Member member = plan.members(index)[m];
      if (listed) tables.slot_rows.at(index, member.slot) = member.row;
      if (tables.row_tokens.rows > 0) tables.row_tokens.flat(member.row) = arrival.token;
      if (experts == 0) continue;
      const int local = quotient(member.row, tables.capacity);
      team.min(&run_first[local], member.row - local * tables.capacity);
      team.add(&run_rows[local], 1);
    }
  });
  team.each(experts, [&](int local) {
    tables.runs.at<int64_t>(local, source) =
        run_rows[local] == 0 ? 0 : int64_t{run_first[local]} << 32 | run_rows[local];
  });
}

template <class Team>
FERRY_SHARED void fill(Team& team, const PlanTables& tables) {
  const Plan& plan = tables.plan;
  for (int source = team.index(); source < plan.ranks; source += team.count()) {
    describe_source(team, tables, source);
  }
  if (team.index() != team.count() - 1) return;
  team.spread(tables.source_ends.rows, [&](int last) {
    int total = 0;
    for (int source = 0; source < plan.ranks; ++source) {
      if (source % tables.source_ends.rows <= last)
        total += plan.arrivals_from(source, source + 1).count;
    }
    tables.source_ends.at(last) = total;
  });
  team.beside(1, tables.expert_ends.rows, [&](int local) {
    int64_t end = 0;
    for (int earlier = 0; earlier <= local; ++earlier) {
      const int count = tables.counts.at(earlier);
      const bool padded = count > 0 && (earlier < local || plan.by_rank());
      end +=
          padded ? (quotient(count - 1, tables.alignment) + int64_t{1}) * tables.alignment : count;
    }
    tables.expert_ends.at(local) = static_cast<int32_t>(end);
  });
  team.beside(2, tables.totals.rows,
              [&](int local) { tables.totals.at<uint32_t>(local) += tables.counts.at(local); });
}

template <class Team>
FERRY_SHARED void fill(Team& team, const OwnSlots& tables) {
  const Plan& plan = tables.plan;
  const int columns = tables.out.columns;
  const Span all = plan.arrivals_from(0, plan.ranks);
  in_pieces(share(all.count, team.count(), team.index()), 1 << 20, [&](Span piece) {
    team.spread(piece.count * columns, [&](int i) {
      const int index = piece.begin + quotient(i, columns);
      const int k = i - quotient(i, columns) * columns;
      if (plan.by_rank()) {
        const bool own = tables.ids.id(index, k, tables.wide_ids) >= 0;
        tables.out.at<float>(index, k) = own ? tables.values.at<float>(index, k) : 0.0F;
        return;
      }
      for (int m = 0; m < plan.arrivals()[index].members; ++m) {
        const Member member = plan.members(index)[m];
        tables.out.at<float>(member.row, k) =
            member.slot == k ? tables.values.flat<float>(member.row) : 0.0F;
      }
    });
  });
}

template <class Team>
FERRY_SHARED void fill(Team& team, const UsedRows& rows) {
  const Plan& plan = rows.plan;
  const int arrivals = plan.arrivals_from(0, plan.ranks).count;
  in_pieces({0, plan.width()}, kFewTerms, [&](Span members) {
    team.copy_rows(arrivals, members.count, rows.bytes, [&](int arrival, int k) -> Copy {
      if (members.begin + k >= plan.arrivals()[arrival].members) return {};
      const int row = plan.members(arrival)[members.begin + k].row;
      return {rows.x.data + row * rows.x.pitch, rows.out.data + row * rows.out.pitch, nullptr};
    });
  });
}

FERRY_SHARED int8_t to_int8(uint16_t bfloat16, float multiplier) {
  const float value = multiplier * std::bit_cast<float>(uint32_t{bfloat16} << 16);
  return std::isnan(value) ? int8_t{0}
                           : static_cast<int8_t>(roundf(std::clamp(value, -127.0F, 127.0F)));
}

template <class Team>
FERRY_SHARED void fill(Team& team, const Int8Rows& rows) {
  constexpr int kRun = 16;  // Loads that are in flight together.
  const int hidden = rows.x.columns;
  for (int local = 0; local < rows.counts.rows; ++local) {
    const float multiplier = 127.0F * rows.scales.at<float>(local);
    const int count = std::min(rows.counts.at(local), rows.capacity);
    for (int i = (team.index() + local) % team.count(); i < count; i += team.count()) {
      const int row = local * rows.capacity + i;
      team.spread(ceil_div(hidden, kRun), [&](int run) {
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

template <bool kAcross, class Team>
FERRY_SHARED void run(Team& team, const Context& /*context*/, const TableCall& call) {
  switch (call.kind) {
    case TableCall::kRouting:
      return fill(team, call.routing);
    case TableCall::kPlan:
      return fill(team, call.plan);
    case TableCall::kOwnSlots:
      return fill(team, call.own_slots);
    case TableCall::kUsedRows:
      return fill(team, call.used_rows);
    case TableCall::kInt8:
      return fill(team, call.int8);
    case TableCall::kWeigh:
      return fill(team, call.weighing);
    case TableCall::kUnused:
      return fill(team, call.unused_rows);
  }
}

}  // namespace ferry
