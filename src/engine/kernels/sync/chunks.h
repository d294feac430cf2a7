// The chunks in which rows cross the network: which rows go into each, where it lies in its ring,
// and the signals at both of its ends. Tile t of a batch uses stage t % stages.
#pragma once

#include "engine/kernels/sync/internode.h"

namespace ferry {

template <class Cta>
class Chunks {
  static constexpr FirstWarp kSendWarps{12};   // Send finished chunks.
  static constexpr FirstWarp kAckWarps{14};    // Acknowledge chunks that have been read.
  static constexpr FirstWarp kClearWarps{14};  // Zero the count of each node's rows.

 public:
  FERRY_DEVICE_FN Chunks(const InternodeOperation<Cta>& op, const Plan& plan, const Tiles& tiles,
                         ChunkScratch& scratch)
      : op_(op), cta_(op.cta), plan_(plan), tiles_(tiles), scratch_(scratch) {}

  [[nodiscard]] FERRY_DEVICE_FN std::byte* outgoing(int neighbour, int tile) const {
    return op_.network().outbox(neighbour) + offset(tile);
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* incoming(int neighbour, int tile) const {
    return op_.network().inbox(neighbour) + offset(tile);
  }
  [[nodiscard]] FERRY_DEVICE_FN int64_t incoming_bytes(int neighbour, int tile) const {
    return op_.network().bytes_from(neighbour, stage(tile));
  }

  // These two wait for each of neighbour_of(0) ... neighbour_of(n - 1) that is not negative.
  template <class NeighbourOf>
  [[nodiscard]] FERRY_DEVICE_FN bool await_room(int tile, int n, NeighbourOf neighbour_of) const {
    if (tile < tiles_.stages) return !op_.failed();  // The credit covers the first lap.
    return op_.wait_for(n, neighbour_of, {NetSignal::kDrained, stage(tile)},
                        epoch(tile - tiles_.stages), TimeoutTier::kTwoSteps);
  }
  template <class NeighbourOf>
  [[nodiscard]] FERRY_DEVICE_FN bool await_chunks(int tile, int n, NeighbourOf neighbour_of) const {
    return op_.wait_for(n, neighbour_of, {NetSignal::kFilled, stage(tile)}, epoch(tile),
                        TimeoutTier::kTwoSteps);
  }

  // `send` and `drain` release what this CTA has written or read, so they must follow
  // complete_writes, and `send` must follow Operation::ok too. They do not sync.
  template <class NeighbourOf, class BytesOf>
  FERRY_DEVICE_FN void send(int tile, int n, NeighbourOf neighbour_of, BytesOf bytes_of) const {
    cta_.for_each_on(kSendWarps, n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour < 0) return;
      op_.network().put_signal(neighbour, stage(tile), offset(tile), bytes_of(i), epoch(tile));
    });
  }
  // Gives back the stages that this CTA has read, if a batch of `tokens` will need them again.
  template <class NeighbourOf>
  FERRY_DEVICE_FN void drain(int tile, int tokens, int n, NeighbourOf neighbour_of) const {
    if (tile + tiles_.stages >= tiles_.count(tokens)) return;
    cta_.for_each_on(kAckWarps, n, [&](int i) {
      op_.network().signal_drained(neighbour_of(i), stage(tile), offset(tile), epoch(tile));
    });
  }

  // Finds the slots of this rank's `tokens` that have a row between this rank and their node: every
  // slot that has one at all, or else only a token's first slot on that node. For slot i of the
  // tokens, keys[i] is then its node or -1.
  FERRY_DEVICE_FN void find_nodes(Span tokens, bool every_slot) const {
    const int topk = plan_.topk;
    cta_.for_each_sync(tokens.count * topk, [&](int i) {
      const Route route = plan_.routes(tokens.begin)[i].unpacked();
      const int rank = rank_of(route, op_.context.rank);
      const bool rowless = rank < 0 || (every_slot && plan_.by_rank() && route.index_on_rank != 0);
      scratch_.nodes[i] = rowless ? int16_t{-1} : op_.map.node[rank];
    });
    cta_.for_each_sync(tokens.count * topk, [&](int i) {
      bool first = true;
      for (int k = small_quotient(i, topk) * topk; k < i && !every_slot; ++k) {
        first = first && scratch_.nodes[k] != scratch_.nodes[i];
      }
      scratch_.keys[i] = first ? scratch_.nodes[i] : -1;
    });
  }
  // Also gives each such slot its row in its node's chunk, as numbers[i].
  FERRY_DEVICE_FN void number(Span tokens, bool every_slot) const {
    cta_.complete_writes();  // Bulk copies share their work area with stable_rank.
    cta_.for_each_on(kClearWarps, op_.net.nodes, [&](int node) { scratch_.rows[node] = 0; });
    find_nodes(tokens, every_slot);
    cta_.stable_rank(scratch_.keys, tokens.count * plan_.topk, scratch_.rows, op_.net.nodes,
                     scratch_.numbers);
  }

  // The rank that a route leads to, or -1 for an unused slot. A route that is out of bounds halts
  // this rank, with `owner` to blame.
  [[nodiscard]] FERRY_DEVICE_FN int rank_of(const Route& route, int owner) const {
    if (route.physical_id >= plan_.physical_experts()) [[unlikely]] {
      op_.fail({Fault::kOutOfBounds, owner, {route.physical_id, plan_.physical_experts()}});
      return -1;
    }
    return route.physical_id < 0 ? -1 : plan_.rank_of(route.physical_id);
  }

  // The route as a dispatch among this node's ranks would have it.
  [[nodiscard]] FERRY_DEVICE_FN Route intranode_route(Route route, int owner) const {
    const int peers = op_.context.peers;
    const int rank = rank_of(route, owner);
    const int peer = rank < 0 ? peers : op_.map.relay_index[rank];
    route.physical_id =
        peer < peers ? route.physical_id + (peer - rank) * plan_.experts_per_rank : -1;
    return route;
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN int stage(int tile) const {
    return tile - quotient(tile, tiles_.stages) * tiles_.stages;
  }
  [[nodiscard]] FERRY_DEVICE_FN uint64_t epoch(int tile) const {
    return round_epoch(op_.sequence(), tile);
  }
  [[nodiscard]] FERRY_DEVICE_FN int64_t offset(int tile) const {
    return kRingOffset + stage(tile) * tiles_.stage_bytes;
  }

  const InternodeOperation<Cta>& op_;
  Cta& cta_;
  const Plan& plan_;
  const Tiles& tiles_;
  ChunkScratch& scratch_;
};

}  // namespace ferry
