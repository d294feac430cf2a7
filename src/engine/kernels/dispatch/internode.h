// Dispatch across nodes. A token crosses to a node once, to its owner's relay there. The relay
// turns its routes into those of a dispatch within that node, and is from then on its owner: each
// item is a round of ../dispatch.h, direct or staged.
//
// A small batch's chunks leave in the send step, before any count is known. A large batch's leave
// from the rounds, some tiles ahead of those that are being forwarded.
#pragma once

#include "engine/kernels/dispatch/epilogue.h"
#include "engine/kernels/dispatch/offsets.h"
#include "engine/kernels/dispatch/pack.h"
#include "engine/kernels/dispatch/planner.h"
#include "engine/kernels/sync/items.h"

namespace ferry {

template <class Team>
class DispatchAcross {
 public:
  FERRY_SHARED DispatchAcross(Team& team, const Context& context, const DispatchCall& call)
      : scratch_(Carver(team.scratch() + map_bytes(context)), call, context.peers,
                 context.reach.waves * context.peers),
        relay_(Carver(team.scratch() + map_bytes(context) + scratch_.bytes), context, call),
        op_(team, context, *scratch_.common, scratch_.headers),
        team_(team),
        context_(context),
        call_(call),
        plan_(call.plan),
        node_plan_(call.plan),
        me_(context.peer) {
    node_plan_.ranks = context.peers;
  }

  FERRY_SHARED void run() const {
    const int64_t row_bytes = call_.format.total_bytes();
    if (op_.has(kSend)) {
      send();
      return op_.post(row_bytes, plan_.bins());
    }
    const bool agreed = tally();
    const Outcome<Team> outcome(op_, call_, scratch_);
    if (op_.has(kCount)) {
      agreed ? outcome.report_rows() : op_.finish();
      return op_.answer();
    }
    if (agreed) {
      lay_out_node();
      if (team_.index() == team_.count() - 1) outcome.record(relay_.first);
      receive();
    }
    if (!op_.last_to_receive(row_bytes, /*may_release=*/false)) return;
    if (!op_.succeeded()) outcome.wipe({op_, call_, node_plan_, scratch_});
    op_.finish();
    op_.answer();
  }

 private:
  [[nodiscard]] FERRY_SHARED const Summary& summary() const { return op_.scratch.summary; }
  [[nodiscard]] FERRY_SHARED Chunks<Team> chunks() const {
    return {op_, plan_, call_.tiles, *relay_.chunk};
  }
  [[nodiscard]] FERRY_SHARED Export<Team> exporting(int tile) const {
    return {op_, call_, *scratch_.fixed, relay_, tile};
  }
  [[nodiscard]] FERRY_SHARED bool early() const {
    return call_.header.small != 0 && call_.tiles.count(plan_.tokens) <= call_.tiles.stages;
  }
  // The group's bin that a node bin stands for.
  [[nodiscard]] FERRY_SHARED int bin_of(int node_bin) const {
    const int places = node_plan_.places();
    if (node_bin >= places) return plan_.places() + op_.source(0, node_bin - places);
    const int peer = plan_.rank_of(node_bin);
    return node_bin + (op_.source(0, peer) - peer) * plan_.experts_per_rank;
  }

  // ---- The send step ----

  // Each planner takes whole tiles, so that it can send them without waiting for the later ones.
  FERRY_SHARED void send() const {
    const Planner<Team> planner(op_, call_, scratch_);
    const int tiles = std::max(call_.tiles.count(plan_.tokens), 1);
    const int useful = early() ? tiles : quotient(plan_.tokens, planner.tile()) + 1;
    const int teams = std::min({team_.count(), tiles, useful, int{kMaxPlanners}});
    if (team_.index() >= teams) return;
    const Span own = share(tiles, teams, team_.index());
    const int first = call_.tiles.span(plan_.tokens, own.begin).begin;
    const Span tokens{first, call_.tiles.span(plan_.tokens, own.end()).begin - first};

    const int64_t stamp = planner.stamp();
    if (!call_.replay) planner.prepare(tokens);
    if (!op_.begin()) return;
    if (!call_.replay) {
      planner.plan(tokens, tokens.begin, [](int /*slot*/, PackedRoute /*route*/) {});
      if (teams > 1 && !planner.follow_earlier_teams(tokens)) return;
    }
    if (team_.index() == teams - 1) {
      int32_t* counts = op_.hole(op_.reach.self()).manifest.counts;
      planner.conclude(stamp, [&](int bin, int32_t count) { counts[bin] = count; });
    }
    if (!early() || (call_.replay && stamp == 0)) return;
    for (int tile = own.begin; tile < own.end(); ++tile) {
      exporting(tile).run();
    }
  }

  // ---- The count step ----

  [[nodiscard]] FERRY_SHARED bool tally() const {
    if (!op_.agree([&] { hand_over_counts(); })) return false;
    team_.beside(1, plan_.ranks, [&](int rank) {
      const int tokens = static_cast<int>(op_.everyone[rank].tokens);
      op_.map.tokens[rank] = tokens;
      Summary& found = op_.scratch.summary;
      team_.max(tokens <= op_.reach.small_batch ? &found.longest_small : &found.longest_bulk,
                tokens);
    });
    return Tally<Team>(op_, call_, scratch_).run_on_sums();
  }

  // The peers need the carried ranks' counts one by one only for this node's bins. For the verdict
  // on other nodes' capacities their sum will do, which keeps this linear in the group's size.
  FERRY_SHARED void hand_over_counts() const {
    const auto count = [&](int wave, int bin) {
      const int neighbour = op_.map.carried[wave];
      return neighbour < 0 ? 0 : op_.hole(neighbour).manifest.counts[bin];
    };
    team_.spread(plan_.bins(), [&](int bin) {
      uint64_t sum = 0;
      repeat(op_.reach.waves, [&](int wave) { sum += static_cast<uint32_t>(count(wave, bin)); });
      const auto total = static_cast<int32_t>(std::min<uint64_t>(sum, kMaxRows + 1));
      repeat(context_.peers, [&](int p) { op_.counts(p, me_)[bin] = total; });
    });
    team_.beside(2, op_.reach.waves * relay_.bins, [&](int i) {
      const int wave = small_quotient(i, relay_.bins);
      const int bin = i - wave * relay_.bins;
      const int rank = op_.source(wave, me_);
      if (rank < 0) return;
      const int32_t value = count(wave, bin_of(bin));
      repeat(context_.peers, [&](int p) { op_.node_counts(p)[rank * relay_.bins + bin] = value; });
    });
  }

  // ---- The receive step ----

  // What the tally of one node would give, for each wave.
  FERRY_SHARED void lay_out_node() const {
    const int width = plan_.experts_per_rank;
    team_.each(relay_.bins, [&](int bin) {
      const int64_t start = bin < node_plan_.places() ? scratch_.start[bin_of(bin)] : 0;
      const int local = bin - me_ * width;
      const bool arrivals = bin == node_plan_.places() + me_;
      const int32_t total = sum_counts(
          op_.node_counts(me_) + bin, relay_.bins, plan_.ranks, [&](int rank, int32_t earlier) {
            const int seat = op_.map.seat[rank];
            const int wave = small_quotient(seat, context_.peers);
            if (seat - wave * context_.peers == me_) {
              relay_.base[wave * relay_.bins + bin] = static_cast<int32_t>(start + earlier);
            }
            if (local >= 0 && local < width) scratch_.incoming[seat * width + local] = earlier;
            if (arrivals) relay_.first[rank] = earlier;
          });
      relay_.total[bin] = scratch_.total[bin_of(bin)];
      relay_.start[bin] = start;
      if (arrivals) op_.scratch.first[context_.peers] = relay_.first[plan_.ranks] = total;
    });
  }
  [[nodiscard]] FERRY_SHARED DispatchScratch scratch_of(int wave) const {
    DispatchScratch scratch = scratch_;
    scratch.total = relay_.total;
    scratch.start = relay_.start;
    scratch.base = relay_.base + ptrdiff_t{wave} * relay_.bins;
    scratch.incoming += ptrdiff_t{wave} * node_plan_.places();
    return scratch;
  }

  FERRY_SHARED void receive() const {
    const DispatchScratch scratch = scratch_of(0);
    const Delivery<Team> delivery(op_, call_, node_plan_, scratch);
    // Small batches go through the window, which spares waiting for the offers.
    const bool bulk = summary().longest_bulk > 0;
    if (bulk && team_.index() == 0) delivery.make_offer();
    delivery.clear_unused_rows();
    const int longest = std::max(summary().longest_small, summary().longest_bulk);
    if (longest == 0) return;
    const Items items(context_, call_.tiles, longest, delivery.bytes_for(1), team_.index());
    if (items.idle() || (bulk && !op_.wait(op_.inbox().offered, op_.sequence()))) return;
    const bool all_direct = team_.all(context_.peers, [&](int p) {
      if (p == me_) scratch.regions[p] = delivery.own_output();
      if (bulk) return delivery.accept_offer(p);
      if (p != me_) scratch.regions[p].rows = -1;
      return false;
    });
    const bool staged = !all_direct && context_.peers > 1;
    const Way way = bulk && call_.offer.data.offset >= 0 ? Way::kDirect : Way::kStaged;

    const int lead = call_.tiles.lead();
    for (int tile = items.lane; tile < lead && !early(); tile += items.rounds.lanes) {
      exporting(tile).run();
    }
    const auto stage = [&](int p, int round) {
      return op_.whole_window(p) + items.rounds.offset(items.lane, round);
    };
    run_rounds(
        op_, items.rounds,
        [&](int round) {
          const Items::Item item = items.at(round);
          if (item.wave == 0 && !early()) exporting(item.tile + lead).pack();
          forward(item, stage(me_, round), staged);
        },
        [&](int round) {
          const Items::Item item = items.at(round);
          if (item.wave != 0) {
            chunks().drain(item.tile, op_.tokens_of(op_.source(item.wave, me_)), 1,
                           [&](int) { return op_.map.carried[item.wave]; });
          } else if (!early()) {
            exporting(item.tile + lead).send();
          }
        },
        [&](int round) {
          const Items::Item item = items.at(round);
          const DispatchScratch of_wave = scratch_of(item.wave);
          const Delivery<Team> arriving(op_, call_, node_plan_, of_wave);
          team_.each(context_.peers, [&](int p) {
            const int rank = op_.source(item.wave, p);
            arriving.expect(p, stage(p, round), call_.tiles.span(op_.tokens_of(rank), item.tile));
            op_.scratch.first[p] = rank < 0 ? 0 : relay_.first[rank];
          });
          arriving.collect({0, items.rounds.tile * context_.peers}, way,
                           op_.map.source + item.wave * context_.peers);
        });
  }

  // Publishes a tile of the rank that this one carries in the item's wave.
  FERRY_SHARED void forward(Items::Item item, std::byte* area, bool staged) const {
    const int owner = op_.source(item.wave, me_);
    const Span tokens = call_.tiles.span(op_.tokens_of(owner), item.tile);
    const bool own = item.wave == 0;
    const auto carried = [&](int) { return op_.map.carried[item.wave]; };
    if (tokens.count == 0 || (!own && !chunks().await_chunks(item.tile, 1, carried))) return;

    // Token t of the tile has row records[t] of the input, and its routes are at that row of these.
    const DispatchScratch scratch = scratch_of(item.wave);
    const Delivery<Team> delivery(op_, call_, node_plan_, scratch);
    std::byte* chunk = chunks().incoming(carried(0), item.tile);
    const Record record = call_.record();
    const std::byte* routes =
        own ? reinterpret_cast<std::byte*>(plan_.routes(0)) : chunk + record.routes_offset;
    const int64_t pitch = own ? int64_t{sizeof(PackedRoute)} * plan_.topk : record.bytes;
    const auto route_at = [&](int row, int slot) {
      return within_node(
          reinterpret_cast<const PackedRoute*>(routes + row * pitch)[slot].unpacked(), owner);
    };
    team_.each(tokens.count, [&](int token) {
      relay_.records[token] = -1;
      if (token != 0) return;
      scratch.regions[delivery.input()] = own ? call_.x : records_at(call_, chunk, tokens.count);
    });
    if (own) {
      team_.each(tokens.count * plan_.topk, [&](int i) {
        const int token = small_quotient(i, plan_.topk);
        const int row = tokens.begin + token;
        if (route_at(row, i - token * plan_.topk).place < 0) return;
        team_.max(&relay_.records[token], row);
      });
    } else {
      index_records(chunk, chunks().incoming_bytes(carried(0), item.tile), tokens, owner,
                    delivery.seals(area, tokens.count));
    }
    delivery.publish(
        tokens.count, area, staged, own,
        [&](int token, int slot) {
          const int row = relay_.records[token];
          return PackedRoute(row < 0 ? Route{.place = -1} : route_at(row, slot));
        },
        [&](int token) { return relay_.records[token]; });
  }

  // Passes on the rows' seals, and checks those of their routes.
  FERRY_SHARED void index_records(std::byte* chunk, int64_t bytes, Span tokens, int owner,
                                  uint32_t* seals) const {
    const Record record = call_.record();
    team_.each(tokens.count, [&](int row) {
      // What lies beyond the chunk's end is never used, but reading it costs no second trip.
      const Record::Label label = record.label(chunk, row);
      if ((row + 1) * record.bytes > bytes) return;
      if (label.token < 0 || label.token >= tokens.count) {
        return op_.fail({Fault::kOutOfBounds, owner, {label.token, tokens.count}});
      }
      relay_.records[label.token] = row;
      if (!call_.verify) return;
      seals[label.token] = label.seal;
      check_seal(op_, label.routes_seal, digest_of(record.routes(chunk, row), plan_.topk),
                 Tag::own(owner, tokens.begin + label.token));
    });
  }

  // The route as a dispatch among this node's ranks would have it.
  [[nodiscard]] FERRY_SHARED Route within_node(Route route, int owner) const {
    const int rank = chunks().rank_of(route, owner);
    const int peer = rank < 0 ? context_.peers : op_.map.seat[rank];
    route.place = peer < context_.peers ? route.place + (peer - rank) * plan_.experts_per_rank : -1;
    return route;
  }

  DispatchScratch scratch_;
  RelayScratch relay_;
  Across<Team> op_;
  Team& team_;
  const Context& context_;
  const DispatchCall& call_;
  const Plan& plan_;
  Plan node_plan_;
  int me_;
};

}  // namespace ferry
