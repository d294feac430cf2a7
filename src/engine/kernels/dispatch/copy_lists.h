// Builds the lists of copies that take a dispatch's rows to their final addresses, and runs them.
// intranode.h says when each is used.
//
// A token's owner pushes a small batch, or publishes a tile of a large one. A receiver then
// collects. All of it sees one node only.
#pragma once

#include "engine/kernels/dispatch/topk_output.h"
#include "engine/kernels/sync/checksums.h"
#include "engine/kernels/sync/rounds.h"

namespace ferry {

// How rows reach this rank. Between nodes a small batch is pulled from its relay's share.
enum class RowPath { kSmall, kPulled, kDirect, kStaged };
constexpr bool goes_in_rounds(RowPath path) { return path >= RowPath::kDirect; }

template <class Cta>
class CopyLists : DispatchBase {
  static constexpr FirstWarp kDestinationWarps{
      12};                                      // Find this rank's region in each peer's window.
  static constexpr FirstWarp kTargetWarps{10};  // List the ranks that each small-batch row goes to.

 public:
  FERRY_DEVICE_FN CopyLists(const Operation<Cta>& op, const DispatchBase& base)
      : DispatchBase(base), op_(op), cta_(op.cta) {}

  // Says where `collect` finds a source's tokens.
  FERRY_DEVICE_FN void expect(int source, std::byte* area, Span tokens) const {
    op_.scratch.spans[source] = tokens;
    fixed_.routes[source] = reinterpret_cast<PackedRoute*>(area);
    scratch_.regions[window_of(source)] = cells(area, tokens.count);
  }

  // Pushing a small batch. Token t goes to cell t of this rank's area on each of its ranks, so no
  // count is needed. A barrier must separate prepare_push and list_targets from push_rows and
  // push_route.
  template <class AreaOn>
  FERRY_DEVICE_FN void prepare_push(AreaOn area_on) const {
    cta_.for_each_on(kDestinationWarps, plan_.ranks, [&](int p) {
      fixed_.routes[p] = reinterpret_cast<PackedRoute*>(area_on(p));
      scratch_.regions[p] = cells(area_on(p), plan_.tokens);
      if (p == 0) scratch_.regions[input()] = call_.x;
    });
  }
  template <class PhysicalIdOf>
  FERRY_DEVICE_FN void list_targets(Span piece, PhysicalIdOf physical_id_of) const {
    cta_.for_each_on(kTargetWarps, piece.count * plan_.ranks, [&](int i) {
      const int job = small_quotient(i, plan_.ranks);
      const int rank = i - job * plan_.ranks;
      const int token = piece.begin + job;
      if (rank == 0) {
        cta_.prefetch(call_.x.row(token), call_.x_row_bytes);
        fixed_.from[job] = {input(), token};
      }
      bool wanted = false;
      repeat(plan_.topk, [&](int slot) {
        wanted |= below(physical_id_of(token, slot) - rank * plan_.experts_per_rank,
                        plan_.experts_per_rank);
      });
      fixed_.table.to[i] = {wanted ? rank : -1, token};
    });
  }
  FERRY_DEVICE_FN void push_rows(Span piece) const {
    const ScatterJobs table = jobs(piece.count, plan_.ranks, call_.quantize, /*throughput=*/false);
    cta_.scatter(table);
    if (!call_.verify) [[likely]]
      return;
    checksum_scattered(op_, table, [&](int job, uint32_t checksum) {
      for (int p = 0; p < plan_.ranks; ++p)
        checksums(fixed_.routes[p], plan_.tokens)[piece.begin + job] = checksum;
    });
  }
  FERRY_DEVICE_FN void push_route(int slot, PackedRoute route) const {
    repeat(plan_.ranks, [&](int p) { fixed_.routes[p][slot] = route; });
  }

  // The owner's side of a round. It writes the tokens' routes to `area`, and their rows too if some
  // rank is `staged`. It writes each row once to every direct rank, and to all its places in this
  // rank's own output.
  //
  // Token t has the routes route_of(t, slot), and row row_of(t) of the input, or -1 for none. Only
  // this rank's `own` rows are quantised and checksummed, since those from another node have been
  // already.
  template <class RouteOf, class RowOf>
  FERRY_DEVICE_FN void publish(int tokens, std::byte* area, bool staged, bool own, RouteOf route_of,
                               RowOf row_of) const {
    const int fanout = plan_.topk + (staged ? 1 : 0);
    cta_.for_each(1, [&](int) { scratch_.regions[window_of(me_)] = cells(area, tokens); });
    in_pieces({0, tokens}, table_rows(fanout), [&](Span piece) {
      list_published(piece, area, staged, {0, 1, fanout}, route_of, row_of);
      const ScatterJobs table =
          jobs(piece.count, fanout, own ? call_.quantize : int{FERRY_QUANTIZE_NONE},
               /*throughput=*/true);
      cta_.scatter(table);
      if (!call_.verify || !own) return;
      checksum_scattered(op_, table, [&](int job, uint32_t checksum) {
        checksums(area, tokens)[piece.begin + job] = checksum;
      });
    });
  }

  // In the rank layout, if every rank is direct and none verifies, a receiver needs only the
  // routes. In these three, some warps write this rank's `rows`, while the others publish the
  // routes of `tokens`, call signal(p) for each peer, or enter all the sources' routes in the plan.
  // The first two take only one list of rows, and in the last no source has more than `longest`
  // tokens.
  FERRY_DEVICE_FN void write_rows_and_publish(Span rows, Span tokens, std::byte* area) const {
    cta_.scatter_overlapped(
        list_rows(rows), tokens.count * plan_.topk,
        [&](int i) { return plan_.routes(tokens.begin)[i]; },
        [&](int i, PackedRoute route) { reinterpret_cast<PackedRoute*>(area)[i] = route; });
  }
  template <class Signal>
  FERRY_DEVICE_FN void write_rows_and_signal(Span rows, Signal signal) const {
    scatter_and_signal(list_rows(rows), plan_.ranks, signal);
  }
  FERRY_DEVICE_FN void write_rows_and_collect(Span rows, int longest) const {
    in_pieces({0, longest}, table_rows(plan_.topk), [&](Span part) {
      const Span piece{part.begin * plan_.ranks, part.count * plan_.ranks};
      cta_.scatter_overlapped(
          list_rows({rows.begin + part.begin, std::clamp(rows.count - part.begin, 0, part.count)}),
          piece.count * plan_.topk, [&](int i) { return expected_route(piece, i); },
          [&](int i, PackedRoute route) { collect_column(piece, i, route.unpacked()); });
    });
  }

  // The receiver's side, for `part` of the sources' interleaved tokens: enters their slots in the
  // plan, and copies each row to wherever it is still missing. `owners` has the rank that each peer
  // carries, or is null on one node.
  FERRY_DEVICE_FN void collect(Span part, RowPath path, const int16_t* owners = nullptr) const {
    in_pieces(part, table_rows(plan_.topk), [&](Span piece) {
      list_collected(piece, path, plan_.topk);
      // In the rank layout, a direct row is the only copy.
      if (path != RowPath::kDirect || !plan_.by_rank()) {
        cta_.scatter(jobs(piece.count, plan_.topk, FERRY_QUANTIZE_NONE, goes_in_rounds(path)));
      }
      if (call_.verify) [[unlikely]]
        verify(piece, owners);
    });
  }

  // Like `collect` in the expert layout, but copies no row.
  FERRY_DEVICE_FN void enter_routes(Span part) const {
    in_pieces(part, kSmallDividends / kMaxTopk, [&](Span piece) {
      const auto load = [&](int i) { return expected_route(piece, i); };
      cta_.for_each_loaded_sync(piece.count * plan_.topk, load, [&](int i, PackedRoute route) {
        if (!here(route.physical_id())) return;
        const int job = small_quotient(i, plan_.topk);
        const Interleaved token(op_.scratch.spans, plan_.ranks, piece.begin + job);
        record_slot(token.peer, token.index, i - job * plan_.topk, route.unpacked(),
                    fixed_.routes[token.peer] + token.offset * plan_.topk);
      });
    });
  }

  // How many tokens of every source fit one list of `exchange`, or 0 if it must make separate
  // lists.
  [[nodiscard]] FERRY_DEVICE_FN int exchanged_tokens() const {
    const bool alike = call_.quantize == FERRY_QUANTIZE_NONE && !call_.verify;
    return alike ? small_quotient(table_rows(plan_.topk + 1), plan_.ranks) : 0;
  }
  // A round on one node: publishes this rank's `own` tokens, collects up to `longest` of each
  // source's, and calls signal(p) for each peer. One of the two uses the link and the other this
  // rank's own memory, so they share their lists. This rank collects no row of its own, and the
  // jobs that those would have are the ones that publish.
  template <class Signal>
  FERRY_DEVICE_FN void exchange(Span own, std::byte* area, bool staged, int longest, RowPath path,
                                Signal signal) const {
    const auto route_of = [&](int token, int slot) {
      return plan_.routes(own.begin + token)[slot];
    };
    const auto row_of = [&](int token) { return own.begin + token; };
    const int most = exchanged_tokens();
    if (most == 0) {
      cta_.for_each(plan_.ranks, signal);
      publish(own.count, area, staged, /*own=*/true, route_of, row_of);
      return collect({0, longest * plan_.ranks}, path);
    }
    const int fanout = plan_.topk + 1;
    const int tokens = std::max(own.count, longest);
    cta_.for_each(1, [&](int) { scratch_.regions[window_of(me_)] = cells(area, own.count); });
    for (int done = 0; done == 0 || done < tokens; done += most) {
      const Span piece{done, std::min(most, tokens - done)};
      list_collected({piece.begin * plan_.ranks, piece.count * plan_.ranks}, path, fanout);
      list_published(common(piece, {0, own.count}), area, staged, {me_, plan_.ranks, fanout},
                     route_of, row_of);
      scatter_and_signal(jobs(piece.count * plan_.ranks, fanout, FERRY_QUANTIZE_NONE, true),
                         done == 0 ? plan_.ranks : 0, signal);
    }
  }

  // Enters one of this rank's slots in the plan, and returns its row, or -1 if the route is out of
  // bounds. `routes` are all of the token's.
  FERRY_DEVICE_FN int record_slot(int source, int token, int slot, const Route& route,
                                  const PackedRoute* routes) const {
    const int row = checked_row(source, route);
    if (row >= 0) enter(source, token, slot, route, routes, row);
    return row;
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN TopkOutput<Cta> topk_output() const { return {op_, *this}; }

  [[nodiscard]] FERRY_DEVICE_FN ScatterJobs jobs(int count, int fanout, int quantize,
                                                 bool throughput) const {
    return {scratch_.regions, fixed_.from,  fixed_.table.to, count,
            fanout,           call_.format, quantize,        throughput};
  }
  template <class Signal>
  FERRY_DEVICE_FN void scatter_and_signal(const ScatterJobs& table, int peers,
                                          Signal signal) const {
    cta_.scatter_overlapped(table, peers, [](int p) { return p; }, [&](int p, int) { signal(p); });
  }

  // Token t of a piece has job first + t x step of a list.
  struct Spacing {
    int first;
    int step;
    int fanout;
  };
  template <class RouteOf, class RowOf>
  FERRY_DEVICE_FN void list_published(Span piece, std::byte* area, bool staged, Spacing spacing,
                                      RouteOf route_of, RowOf row_of) const {
    const int topk = plan_.topk;
    const auto load = [&](int i) {
      const int token = small_quotient(i, topk);
      return route_of(piece.begin + token, i - token * topk);
    };
    cta_.for_each_loaded_sync(piece.count * topk, load, [&](int i, PackedRoute packed) {
      const int token = small_quotient(i, topk);
      const int slot = i - token * topk;
      const int job = spacing.first + token * spacing.step;
      RowRef* to = fixed_.table.to + job * spacing.fanout;
      reinterpret_cast<PackedRoute*>(area)[piece.begin * topk + i] = packed;
      to[slot] = direct_target(packed.unpacked());
      if (slot != 0) return;
      const int from = row_of(piece.begin + token);
      fixed_.from[job] = {input(), from};
      if (staged) to[topk] = {from >= 0 ? window_of(me_) : -1, piece.begin + token};
    });
  }
  FERRY_DEVICE_FN ScatterJobs list_rows(Span rows) const {
    const auto load = [&](int i) { return plan_.routes(rows.begin)[i]; };
    cta_.for_each_loaded_sync(rows.count * plan_.topk, load, [&](int i, PackedRoute route) {
      fixed_.table.to[i] = direct_target(route.unpacked());
      if (i < rows.count) fixed_.from[i] = {input(), rows.begin + i};
    });
    return jobs(rows.count, plan_.topk, call_.quantize, /*throughput=*/true);
  }
  // `fanout` is the top-k, or one more.
  FERRY_DEVICE_FN void list_collected(Span piece, RowPath path, int fanout) const {
    const int topk = plan_.topk;
    const auto load = [&](int i) { return expected_route(piece, i); };
    if (plan_.by_rank()) cta_.for_each_sync(piece.count, [&](int job) { fixed_.rows[job] = -1; });
    cta_.for_each_loaded_sync(piece.count * topk, load, [&](int i, PackedRoute packed) {
      const Route route = packed.unpacked();
      const int job = small_quotient(i, topk);
      if (plan_.by_rank()) topk_output().stage(i, route);
      RowRef* to = fixed_.table.to + (i + job * (fanout - topk));
      to[0] = collect_slot(piece, i, route, path);
      if (fanout > topk && i + 1 == (job + 1) * topk) to[1] = RowRef::none();
    });
    if (plan_.by_rank()) topk_output().write_staged(piece.count);
  }

  FERRY_DEVICE_FN void verify(Span piece, const int16_t* owners) const {
    cta_.complete_writes();
    cta_.digest(
        piece.count * plan_.topk, call_.format,
        [&](int i) {
          return scratch_.landed[i] < 0 ? Located{}
                                        : locate(scratch_.regions[me_], scratch_.landed[i]);
        },
        [&](int i, uint32_t digest) {
          const Span* spans = op_.scratch.spans;
          const Interleaved token(spans, plan_.ranks, piece.begin + i / plan_.topk);
          verify_checksum(
              op_, checksums(fixed_.routes[token.peer], spans[token.peer].count)[token.offset],
              digest, Tag::own(owners != nullptr ? owners[token.peer] : token.peer, token.index));
        });
  }
  [[nodiscard]] FERRY_DEVICE_FN int16_t last_slot_here(const PackedRoute* routes) const {
    int k = plan_.topk - 1;
    while (k > 0 && !here(routes[k].physical_id())) --k;
    return static_cast<int16_t>(k);
  }

  // Nothing that a peer supplied becomes an address unchecked.
  [[nodiscard]] FERRY_DEVICE_FN bool in_bounds(int64_t value, int64_t limit, int peer) const {
    if (below(value, limit)) [[likely]]
      return true;
    op_.blame(peer, value, limit);
    return false;
  }

  // Where the owner writes the row for this slot, if anywhere.
  FERRY_DEVICE_FN RowRef direct_target(const Route& route) const {
    if (route.physical_id < 0) return RowRef::none();
    const int rank = plan_.rank_of(route.physical_id);
    const bool wanted = route.index_on_rank == 0 || (rank == me_ && !plan_.by_rank());
    const int64_t row = plan_.row_of(route, rank, scratch_.base);
    const int rows = scratch_.regions[rank].rows;
    if (!wanted || rows < 0 || !in_bounds(row, rows, rank)) return RowRef::none();
    if (rank != me_) cta_.add(&op_.scratch.moved[0][rank], 1);
    return {rank, static_cast<int32_t>(row)};
  }

  [[nodiscard]] FERRY_DEVICE_FN bool has_row_here(const Route& route) const {
    return here(route.physical_id) && (!plan_.by_rank() || route.index_on_rank == 0);
  }

  // The route of slot i of `piece` of the sources' interleaved tokens.
  [[nodiscard]] FERRY_DEVICE_FN PackedRoute expected_route(Span piece, int i) const {
    const int job = small_quotient(i, plan_.topk);
    const Interleaved token(op_.scratch.spans, plan_.ranks, piece.begin + job);
    if (token.index < 0) return PackedRoute({.physical_id = -1});
    return cta_.load_from_peer(fixed_.routes[token.peer][(token.offset - job) * plan_.topk + i]);
  }

  FERRY_DEVICE_FN int checked_row(int source, const Route& route) const {
    const int local = route.physical_id - me_ * plan_.experts_per_rank;
    const int64_t arrival = int64_t{op_.scratch.first[source]} + route.arrival;
    const int64_t row = plan_.by_rank()
                            ? arrival
                            : scratch_.start[route.physical_id] + route.ordinal +
                                  scratch_.incoming[source * plan_.experts_per_rank + local];
    const bool valid = below(arrival, plan_.arrival_room) &&
                       route.index_on_rank <= route.others_on_rank &&
                       route.others_on_rank < plan_.topk;
    return in_bounds(valid ? row : -1, call_.output_address.data.rows, source)
               ? static_cast<int>(row)
               : -1;
  }
  FERRY_DEVICE_FN void enter(int source, int token, int slot, const Route& route,
                             const PackedRoute* routes, int row) const {
    if (!call_.reuses_plan) {
      const int arrival = op_.scratch.first[source] + route.arrival;
      plan_.local_slots(arrival)[route.index_on_rank] = {row, slot, route.weight};
      if (route.index_on_rank == 0) {
        plan_.arrivals()[arrival] = {
            token, static_cast<int16_t>(plan_.by_rank() ? 1 : route.others_on_rank + 1),
            plan_.rules.by_last_slot ? last_slot_here(routes) : int16_t{0}};
      }
    }
    if (!plan_.by_rank() && call_.out_weights != nullptr) call_.out_weights[row] = route.weight;
  }

  // All of the rank layout's work for one slot. It looks for its token's lead slot by itself, and
  // so needs neither a list nor a barrier.
  FERRY_DEVICE_FN void collect_column(Span piece, int entry, const Route& own) const {
    const int job = small_quotient(entry, plan_.topk);
    const int slot = entry - job * plan_.topk;
    const Interleaved token(op_.scratch.spans, plan_.ranks, piece.begin + job);
    if (token.index < 0) return;
    const PackedRoute* routes = fixed_.routes[token.peer] + token.offset * plan_.topk;
    int lead = -1;
    repeat_loaded(
        plan_.topk, [&](int k) { return routes[k].lead_physical_id(); },
        [&](int k, int physical_id) { lead = here(physical_id) ? k : lead; });
    if (lead < 0) return;
    const Route route = routes[lead].unpacked();
    const int row = has_row_here(route) ? checked_row(token.peer, route) : -1;
    if (row < 0) return;
    if (slot == lead) enter(token.peer, token.index, slot, route, routes, row);
    topk_output().write(row, slot, own);
  }

  // Records one slot of a source's token, and returns the row that still needs its data, if any.
  FERRY_DEVICE_FN RowRef collect_slot(Span piece, int entry, const Route& route,
                                      RowPath path) const {
    if (call_.verify) [[unlikely]]
      scratch_.landed[entry] = -1;
    const bool lead = route.index_on_rank == 0;
    if (!has_row_here(route)) return RowRef::none();

    const int job = small_quotient(entry, plan_.topk);
    const int slot = entry - job * plan_.topk;
    const Interleaved token(op_.scratch.spans, plan_.ranks, piece.begin + job);
    const int source = token.peer;
    const PackedRoute* routes = fixed_.routes[source] + token.offset * plan_.topk;
    if (path == RowPath::kSmall && lead) {
      cta_.prefetch(scratch_.regions[window_of(source)].row(token.offset),
                    static_cast<int>(call_.cell()));
    }
    const RowRef own_row{me_, record_slot(source, token.index, slot, route, routes)};
    if (own_row.row < 0) return RowRef::none();
    if (call_.verify) [[unlikely]]
      scratch_.landed[entry] = own_row.row;
    if (plan_.by_rank()) fixed_.rows[job] = own_row.row;

    // `publish` has written all the copies of this rank's own rows.
    if (goes_in_rounds(path) && source == me_) return RowRef::none();
    // The lead slot sets the source of the token's copies, and the others are only destinations. A
    // direct row is already at the lead slot's place, and is copied from there. Any other is in a
    // window.
    if (!lead) return own_row;
    if (path == RowPath::kDirect) {
      fixed_.from[job] = own_row;
      return RowRef::none();
    }
    fixed_.from[job] = {window_of(source), token.offset};
    if (path != RowPath::kSmall && source != me_) cta_.add(&op_.scratch.moved[1][source], 1);
    return own_row;
  }

  const Operation<Cta>& op_;
  Cta& cta_;
};

}  // namespace ferry
