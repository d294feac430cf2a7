// Chunks: what goes into each, where it lies, and the signals at both of its ends.
#pragma once

#include "engine/kernels/sync/internode.h"

namespace ferry {

template <class Cta>
class Chunks {
 public:
  FERRY_DEVICE_FN Chunks(const InternodeOperation<Cta>& op, const Plan& plan, const Tiles& tiles,
                         ChunkScratch& scratch)
      : op_(op), cta_(op.cta), plan_(plan), tiles_(tiles), scratch_(scratch) {}

  [[nodiscard]] FERRY_DEVICE_FN std::byte* outgoing(int neighbour, int tile) const {
    return op_.ring(op_.net.outbox, neighbour) + stage(tile) * tiles_.stage_bytes;
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* incoming(int neighbour, int tile) const {
    return op_.ring(op_.net.inbox, neighbour) + stage(tile) * tiles_.stage_bytes;
  }
  [[nodiscard]] FERRY_DEVICE_FN int64_t incoming_bytes(int neighbour, int tile) const {
    return op_.net_mailbox(neighbour).filled[stage(tile)].bytes;
  }

  // These two wait for neighbour_of(0) ... neighbour_of(n - 1), but for those that are negative.
  template <class NeighbourOf>
  [[nodiscard]] FERRY_DEVICE_FN bool await_room(int tile, int n, NeighbourOf neighbour_of) const {
    if (tile < tiles_.stages) return !op_.failed();  // The slot's credit covers the first lap.
    return op_.wait_for(
        n, neighbour_of,
        [&](NetMailbox& net_mailbox) -> uint64_t& { return net_mailbox.drained[stage(tile)]; },
        epoch(tile - tiles_.stages), TimeoutTier::kTwoSteps);
  }
  template <class NeighbourOf>
  [[nodiscard]] FERRY_DEVICE_FN bool await_chunks(int tile, int n, NeighbourOf neighbour_of) const {
    return op_.wait_for(
        n, neighbour_of,
        [&](NetMailbox& net_mailbox) -> uint64_t& { return net_mailbox.filled[stage(tile)].epoch; },
        epoch(tile), TimeoutTier::kTwoSteps);
  }

  // These two are signals, so they follow `complete`, and the first `sound` too. They have no
  // barrier.
  template <class NeighbourOf, class BytesOf>
  FERRY_DEVICE_FN void send(int tile, int n, NeighbourOf neighbour_of, BytesOf bytes_of) const {
    cta_.for_each_on(2, n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour == op_.net.self()) {
        NetMailbox::Chunk& filled = op_.net_mailbox(neighbour).filled[stage(tile)];
        filled.bytes = bytes_of(i);
        cta_.release(op_.context.peer, filled.epoch, epoch(tile));
      } else if (neighbour >= 0) {
        op_.command(message(Message::kChunk, tile), neighbour, bytes_of(i));
      }
    });
  }
  // Gives back the stages that this CTA has read, if the batch of `tokens` will need them again.
  template <class NeighbourOf>
  FERRY_DEVICE_FN void drain(int tile, int tokens, int n, NeighbourOf neighbour_of) const {
    if (tile + tiles_.stages >= tiles_.count(tokens)) return;
    cta_.for_each_on(1, n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour == op_.net.self()) {
        cta_.release(op_.context.peer, op_.net_mailbox(neighbour).drained[stage(tile)],
                     epoch(tile));
      } else {
        op_.command(message(Message::kDrained, tile), neighbour, 0);
      }
    });
  }

  // Numbers this rank's `tokens` within each node's chunk: every slot that has a row, or else only
  // a token's first on that node. For slot i of the tile, keys[i] is then its node or -1, and
  // numbers[i] its row.
  FERRY_DEVICE_FN void number(Span tokens, bool every_slot) const {
    const int topk = plan_.topk;
    cta_.complete_writes();  // Bulk copies share memory with Cta::number.
    cta_.for_each_on(1, op_.net.nodes, [&](int node) { scratch_.rows[node] = 0; });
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
    cta_.stable_rank(scratch_.keys, tokens.count * topk, scratch_.rows, op_.net.nodes,
                     scratch_.numbers);
  }

  // Negative for an unused slot, or one that `owner` cannot have planned.
  [[nodiscard]] FERRY_DEVICE_FN int rank_of(const Route& route, int owner) const {
    if (route.physical_id >= plan_.physical_experts()) [[unlikely]] {
      op_.fail({Fault::kOutOfBounds, owner, {route.physical_id, plan_.physical_experts()}});
      return -1;
    }
    return route.physical_id < 0 ? -1 : plan_.rank_of(route.physical_id);
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN int stage(int tile) const {
    return tile - quotient(tile, tiles_.stages) * tiles_.stages;
  }
  [[nodiscard]] FERRY_DEVICE_FN uint64_t epoch(int tile) const {
    return round_epoch(op_.sequence(), tile);
  }
  [[nodiscard]] FERRY_DEVICE_FN Message message(Message::Kind kind, int tile) const {
    return {kind, 0, static_cast<uint16_t>(stage(tile)), epoch(tile),
            stage(tile) * tiles_.stage_bytes};
  }

  const InternodeOperation<Cta>& op_;
  Cta& cta_;
  const Plan& plan_;
  const Tiles& tiles_;
  ChunkScratch& scratch_;
};

}  // namespace ferry
