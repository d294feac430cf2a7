// The owner's side of an internode dispatch: packs one tile into a chunk for each other node, and
// sends them.
#pragma once

#include "engine/kernels/dispatch/base.h"
#include "engine/kernels/sync/checksums.h"
#include "engine/kernels/sync/chunks.h"

namespace ferry {

template <class Cta>
class Packer : DispatchBase {
  static constexpr FirstWarp kChunkWarps{14};  // Find each node's outgoing chunk.

 public:
  FERRY_DEVICE_FN Packer(const InternodeOperation<Cta>& op, const DispatchBase& base,
                         const RelayScratch& relay, int tile)
      : DispatchBase(base),
        op_(op),
        relay_(relay),
        chunks_(op, plan_, call_.tiles, *relay.chunk),
        tile_(tile),
        tokens_(call_.tiles.span(plan_.tokens, tile)) {}

  FERRY_DEVICE_FN void run() const {
    pack();
    op_.cta.complete_writes();
    if (op_.ok()) send();
  }

  // Each row is read, and quantised, once for all nodes.
  FERRY_DEVICE_FN void pack() const {
    const int nodes = op_.net.nodes;
    if (tokens_.count == 0) return;
    if (!chunks_.await_room(tile_, nodes, [&](int node) { return relay_on(node); })) return;

    chunks_.number(tokens_, /*every_slot=*/false);
    op_.cta.for_each_on(kChunkWarps, nodes, [&](int node) {
      if (relay_on(node) < 0) {
        relay_.outgoing[nodes] = call_.x;
      } else {
        relay_.outgoing[node] =
            call_.packed_rows(chunk_for(node), call_.record().bytes, tokens_.count);
      }
    });
    op_.cta.for_each_sync(tokens_.count * plan_.topk, [&](int i) { list_targets(i); });
    const ScatterJobs jobs{relay_.outgoing, fixed_.from,  fixed_.table.to, tokens_.count,
                           plan_.topk,      call_.format, call_.quantize,  /*throughput=*/true};
    op_.cta.scatter(jobs);
    if (call_.verify)
      checksum_scattered(op_, jobs,
                         [&](int token, uint32_t checksum) { store_checksums(token, checksum); });
  }

  // This must follow complete_writes and Operation::ok.
  FERRY_DEVICE_FN void send() const {
    chunks_.send(
        tile_, tokens_.count > 0 ? op_.net.nodes : 0, [&](int node) { return relay_on(node); },
        [&](int node) { return relay_.chunk->rows[node] * call_.record().bytes; });
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN int relay_on(int node) const {
    return node == op_.net.node ? -1 : op_.map.relay[node];
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* chunk_for(int node) const {
    return chunks_.outgoing(relay_on(node), tile_);
  }

  // A token's first slot on a node lists the copy of its row to that node's chunk, and writes the
  // rest of its record.
  FERRY_DEVICE_FN void list_targets(int i) const {
    const int topk = plan_.topk;
    const int home = op_.net.node;
    const int token = small_quotient(i, topk);
    const int node = relay_.chunk->keys[i] == home ? -1 : relay_.chunk->keys[i];
    if (i == token * topk) fixed_.from[token] = {op_.net.nodes, tokens_.begin + token};
    fixed_.table.to[i] = {node, node < 0 ? 0 : relay_.chunk->numbers[i]};
    if (node < 0) return;
    const ChunkRecord record = call_.record();
    record.trailer(chunk_for(node), relay_.chunk->numbers[i]).token = token;
    PackedRoute* to = record.routes(chunk_for(node), relay_.chunk->numbers[i]);
    const PackedRoute* routes = plan_.routes(tokens_.begin + token);
    for (int first = 0; first < topk; first += 4) {
      PackedRoute batch[4];  // These loads are in flight together.
      for (int k = 0; k < 4; ++k) batch[k] = routes[std::min(first + k, topk - 1)];
      for (int k = 0; k < 4; ++k) {
        if (first + k < topk) to[first + k] = batch[k];
      }
    }
  }

  FERRY_DEVICE_FN void store_checksums(int token, uint32_t row_checksum) const {
    const int topk = plan_.topk;
    const uint32_t routes_checksum =
        checksum(op_, digest_of(plan_.routes(tokens_.begin + token), topk),
                 Tag::own(context_.rank, tokens_.begin + token));
    for (int k = 0; k < topk; ++k) {
      const RowRef to = fixed_.table.to[token * topk + k];
      if (to.region < 0) continue;
      call_.record().trailer(chunk_for(to.region), to.row) = {token, row_checksum, routes_checksum};
    }
  }

  const InternodeOperation<Cta>& op_;
  const RelayScratch& relay_;
  Chunks<Cta> chunks_;
  int tile_;
  Span tokens_;
};

}  // namespace ferry
