// Dispatch of a small batch between nodes, by the low-latency schedule: one message to each
// neighbour, and one hop after it. A rank with a large batch may take part in the same operation.
//
//   send      The owner writes a message for each node, its own included. It has the post, all the
//             routes, and the rows that the node wants. Some CTAs plan while the others copy rows.
//   forward   The relay copies each message to a region of its own share, as the tile of an
//             intranode dispatch. That needs no count, so it is done while the counts are shared.
//   collect   Each peer pulls its rows from there, straight to their places.
#pragma once

#include "engine/kernels/dispatch/copy_lists.h"
#include "engine/kernels/dispatch/planner.h"
#include "engine/kernels/sync/chunks.h"

namespace ferry {

template <class Cta>
class DispatchMessages : DispatchBase {
  static constexpr FirstWarp kRegionWarps{14};  // Describe where the rows come from and go to.

 public:
  FERRY_DEVICE_FN DispatchMessages(const InternodeOperation<Cta>& op, const DispatchBase& base,
                                   const RelayScratch& relay)
      : DispatchBase(base), op_(op), cta_(op.cta), relay_(relay) {}

  // Every CTA calls this. The one that has planned last calls post_counts(id_or_hash).
  template <class PostCounts>
  FERRY_DEVICE_FN void send(PostCounts post_counts) const {
    const Planner<Cta> planner(op_, *this);
    const int planners = call_.planners_among(cta_.count());
    const int64_t id_or_hash = planner.id_or_hash();
    if (cta_.index() < planners) {
      if (cta_.index() == planners - 1) clear_peak();
      const bool begun =
          planner.plan_small(op_, planners, id_or_hash, [&](int slot, PackedRoute route) {
            repeat(op_.net.nodes, [&](int node) {
              call_.message(plan_.tokens).template head<PackedRoute>(box_for(node))[slot] = route;
            });
          });
      if (!begun) return;
      if (call_.verify) [[unlikely]]
        checksum_routes(split(plan_.tokens, planners, cta_.index()));
      if (cta_.index() == planners - 1) {
        post_counts(id_or_hash);
        if (!call_.reuses_plan) post_peak();
      }
    }
    const int first = cta_.count() > 1 ? planners : 0;
    // A plan whose id is 0 is that of a failed dispatch, and has no routes.
    if (cta_.index() < first || (call_.reuses_plan && id_or_hash == 0)) return;
    in_pieces(split(plan_.tokens, cta_.count() - first, cta_.index() - first),
              table_rows(plan_.topk), [&](Span piece) { pack(planner, piece); });
  }

  // The length of the message to a neighbour, if that is one of this rank's relays, or else 0.
  [[nodiscard]] FERRY_DEVICE_FN int64_t message_bytes(int neighbour, int64_t rows) const {
    const int node = op_.map.node[op_.net.map->neighbour[neighbour]];
    return op_.map.relay[node] == neighbour ? call_.message(plan_.tokens).bytes(rows) : 0;
  }

  // This CTA is one of `ctas` that share the waves. All the posts have come.
  FERRY_DEVICE_FN void forward(int index, int ctas) const {
    const int waves = op_.net.waves;
    const int parts = std::max(small_quotient(ctas, waves), 1);
    for (int unit = index; unit < waves * parts; unit += ctas) {
      const int wave = small_quotient(unit, parts);
      if (op_.map.carried[wave] < 0) continue;
      const Header& header = op_.header_of(wave);
      const int64_t tokens = header.small != 0 ? header.tokens : 0;
      // Whatever is passed over here, every rank finds wrong when it has all the headers.
      const bool agrees =
          cta_.all_of_sync(kHeaderWords, [&](int word) { return op_.word_agrees(header, word); });
      if (!agrees || !call_.fits_message(op_.net, tokens)) continue;
      in_pieces(split(static_cast<int>(tokens), parts, unit - wave * parts), table_rows(plan_.topk),
                [&](Span piece) { forward(wave, static_cast<int>(tokens), piece); });
    }
  }

  // All the CTAs share the tokens of all the waves. node_view(wave) is the operation as an
  // intranode dispatch of that wave's ranks.
  template <class NodeView>
  FERRY_DEVICE_FN void collect(NodeView node_view) const {
    const int longest = op_.scratch.summary.longest_small;
    if (longest == 0) return;
    if (!call_.fits_message(op_.net, longest)) [[unlikely]] {
      return cta_.for_each_sync(plan_.ranks, [&](int rank) {
        if (op_.map.tokens[rank] != -longest) return;
        op_.fail({Fault::kOutOfBounds, rank, {bytes_for(longest), op_.net.region_bytes}});
      });
    }
    const int each = longest * context_.peers;
    const Span own = split(op_.net.waves * each, cta_.count(), cta_.index());
    for (int at = own.begin; at < own.end();) {
      const int wave = quotient(at, each);
      const int end = std::min(own.end(), (wave + 1) * each);
      const CopyLists<Cta> arriving(op_, node_view(wave));
      cta_.for_each_sync(context_.peers, [&](int p) {
        const int rank = op_.source(wave, p);
        arriving.expect(p, region(p, wave), {0, rank < 0 ? 0 : std::max(-op_.map.tokens[rank], 0)});
        op_.scratch.first[p] = rank < 0 ? 0 : relay_.first[rank];
      });
      arriving.collect({at - wave * each, end - at}, RowPath::kPulled,
                       op_.map.source + wave * context_.peers);
      at = end;
    }
  }

  // Follows Epilogue::record, in the same CTA, if all the batches are small.
  FERRY_DEVICE_FN void record_peak() const {
    PeakLoad& peak = op_.scratch.peak;
    cta_.for_each_sync(1, [&](int) { peak = {}; });
    cta_.for_each_sync(plan_.ranks, [&](int rank) {
      const int32_t* counts = scratch_.total + ptrdiff_t{rank} * plan_.experts_per_rank;
      int64_t rows = plan_.by_rank() ? scratch_.total[plan_.physical_experts() + rank] : 0;
      repeat(plan_.by_rank() ? 0 : plan_.experts_per_rank,
             [&](int local) { rows += counts[local]; });
      const auto on_a_node = static_cast<uint64_t>(op_.everyone[rank].most_on_a_node);
      cta_.max(&peak.rows, static_cast<int>(std::min(rows, int64_t{kMaxRows})));
      cta_.max(&peak.on_a_node, static_cast<int>(std::min(on_a_node, uint64_t{kMaxRows})));
    });
    cta_.for_each(1, [&](int) { plan_.sources()[plan_.ranks].tokens = peak.packed(); });
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN std::byte* box_for(int node) const {
    return op_.network().outbox(op_.map.relay[node]);
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* region(int peer, int wave) const {
    return op_.share_of(peer) + wave * op_.net.region_bytes;
  }
  [[nodiscard]] FERRY_DEVICE_FN Region cells_in(std::byte* box, int tokens) const {
    return call_.packed_rows(box + call_.message(tokens).cells_offset, call_.cell(), tokens);
  }

  // These two find Header::most_on_a_node. A barrier comes between them.
  FERRY_DEVICE_FN void clear_peak() const {
    cta_.for_each_on(kRegionWarps, op_.net.nodes, [&](int node) {
      relay_.chunk->rows[node] = 0;
      if (node == 0) op_.scratch.peak = {};
    });
  }
  FERRY_DEVICE_FN void post_peak() const {
    const int first = plan_.by_rank() ? plan_.physical_experts() : 0;
    int32_t& most = op_.scratch.peak.on_a_node;
    cta_.for_each_sync(plan_.by_rank() ? plan_.ranks : plan_.physical_experts(), [&](int i) {
      const int count = scratch_.total[first + i];
      if (count == 0) return;
      const int node = op_.map.node[plan_.by_rank() ? i : plan_.rank_of(i)];
      cta_.max(&most, cta_.add(&relay_.chunk->rows[node], count) + count);
    });
    // The neighbours' posts are copies of this header.
    cta_.for_each(1, [&](int) { op_.own_mailbox().header[me_].most_on_a_node = most; });
  }

  // A token's first slot on a node takes a cell of that node's message.
  FERRY_DEVICE_FN void pack(const Planner<Cta>& planner, Span tokens) const {
    const int topk = plan_.topk;
    const int nodes = op_.net.nodes;
    int16_t* node_of = fixed_.table.ids;
    if (op_.failed()) return;
    cta_.for_each(tokens.count * topk, [&](int i) {
      const int job = small_quotient(i, topk);
      const int slot = i - job * topk;
      const int token = tokens.begin + job;
      if (slot == 0) {
        cta_.prefetch(call_.x.row(token), call_.x_row_bytes);
        fixed_.from[job] = {nodes, token};
      }
      const int physical_id = call_.reuses_plan
                                  ? plan_.routes(token)[slot].physical_id()
                                  : planner.physical_id_of(token, slot, planner.indirect());
      node_of[i] = below(physical_id, plan_.physical_experts())
                       ? op_.map.node[plan_.rank_of(physical_id)]
                       : int16_t{-1};
    });
    if (!op_.begin()) return;

    cta_.for_each_on(kRegionWarps, nodes + 1, [&](int node) {
      relay_.outgoing[node] = node < nodes ? cells_in(box_for(node), plan_.tokens) : call_.x;
    });
    cta_.for_each_sync(tokens.count * topk, [&](int i) {
      const int job = small_quotient(i, topk);
      const int node = node_of[i];
      bool first = node >= 0;
      for (int k = job * topk; k < i; ++k) first = first && node_of[k] != node;
      fixed_.table.to[i] = RowRef::none();
      if (!first) return;
      const int cell = op_.take_cell(op_.map.relay[node]);
      if (cell >= plan_.tokens) [[unlikely]]
        return op_.blame(me_, cell, plan_.tokens);
      call_.message(plan_.tokens).table(box_for(node))[tokens.begin + job] = cell;
      fixed_.table.to[i] = {node, cell};
    });
    const ScatterJobs jobs{relay_.outgoing, fixed_.from,    fixed_.table.to,     tokens.count, topk,
                           call_.format,    call_.quantize, /*throughput=*/false};
    cta_.scatter(jobs);
    if (!call_.verify) [[likely]]
      return;
    checksum_scattered(op_, jobs, [&](int job, uint32_t sum) {
      post_checksum(plan_.tokens + tokens.begin + job, sum);
    });
  }

  FERRY_DEVICE_FN void checksum_routes(Span tokens) const {
    cta_.for_each(tokens.count, [&](int i) {
      const int token = tokens.begin + i;
      const uint32_t digest = digest_of(plan_.routes(token), plan_.topk);
      post_checksum(2 * plan_.tokens + token,
                    checksum(op_, digest, Tag::own(context_.rank, token)));
    });
  }
  FERRY_DEVICE_FN void post_checksum(int entry, uint32_t sum) const {
    for (int node = 0; node < op_.net.nodes; ++node) {
      call_.message(plan_.tokens).table(box_for(node))[entry] = static_cast<int32_t>(sum);
    }
  }

  FERRY_DEVICE_FN void forward(int wave, int tokens, Span piece) const {
    const int topk = plan_.topk;
    const int owner = op_.source(wave, me_);
    const MessageLayout message = call_.message(tokens);
    std::byte* box = op_.network().inbox(op_.map.carried[wave]);
    std::byte* area = region(me_, wave);
    cta_.for_each_sync(piece.count, [&](int job) {
      fixed_.table.to[job] = RowRef::none();
      if (call_.verify) [[unlikely]] {
        const int token = piece.begin + job;
        const uint32_t digest = digest_of(message.head<PackedRoute>(box) + token * topk, topk);
        verify_checksum(op_, message.table(box)[2 * tokens + token], digest,
                        Tag::own(owner, token));
        checksums(area, tokens)[token] = message.table(box)[tokens + token];
      }
      if (job != 0) return;
      relay_.outgoing[0] = cells_in(box, tokens);
      relay_.outgoing[1] = cells(area, tokens);
    });
    const Chunks<Cta> chunks(op_, plan_, call_.tiles, *relay_.chunk);
    cta_.for_each_sync(piece.count * topk, [&](int i) {
      const int job = small_quotient(i, topk);
      const int cell = message.table(box)[piece.begin + job];  // Junk if the token has no row.
      const Route route = chunks.intranode_route(
          message.head<PackedRoute>(box)[piece.begin * topk + i].unpacked(), owner);
      reinterpret_cast<PackedRoute*>(area)[piece.begin * topk + i] = PackedRoute(route);
      if (route.physical_id < 0) return;
      if (!below(cell, tokens)) [[unlikely]]
        return op_.fail({Fault::kOutOfBounds, owner, {cell, tokens}});
      // All of the token's slots on this node write the same.
      fixed_.from[job] = {0, cell};
      fixed_.table.to[job] = {1, piece.begin + job};
    });
    cta_.scatter({relay_.outgoing, fixed_.from, fixed_.table.to, piece.count, 1, call_.format,
                  FERRY_QUANTIZE_NONE, /*throughput=*/false});
  }

  const InternodeOperation<Cta>& op_;
  Cta& cta_;
  const RelayScratch& relay_;
};

}  // namespace ferry
