// Chunks: what goes into each, where it lies, and the signals at both of its ends.
#pragma once

#include "engine/kernels/sync/internode.h"

namespace ferry {

template <class Team>
class Chunks {
 public:
  FERRY_SHARED Chunks(const Across<Team>& op, const Plan& plan, const Tiles& tiles,
                      ChunkScratch& scratch)
      : op_(op), team_(op.team), plan_(plan), tiles_(tiles), scratch_(scratch) {}

  [[nodiscard]] FERRY_SHARED std::byte* outgoing(int neighbour, int tile) const {
    return op_.ring(op_.reach.outbox, neighbour) + stage(tile) * tiles_.stage_bytes;
  }
  [[nodiscard]] FERRY_SHARED std::byte* incoming(int neighbour, int tile) const {
    return op_.ring(op_.reach.inbox, neighbour) + stage(tile) * tiles_.stage_bytes;
  }
  [[nodiscard]] FERRY_SHARED int64_t incoming_bytes(int neighbour, int tile) const {
    return op_.hole(neighbour).filled[stage(tile)].bytes;
  }

  // These two wait for neighbour_of(0) ... neighbour_of(n - 1), but for those that are negative.
  template <class NeighbourOf>
  [[nodiscard]] FERRY_SHARED bool await_room(int tile, int n, NeighbourOf neighbour_of) const {
    if (tile < tiles_.stages) return !op_.failed();  // The slot's credit covers the first lap.
    return op_.wait_for(
        n, neighbour_of, [&](Pigeonhole& hole) -> uint64_t& { return hole.drained[stage(tile)]; },
        epoch(tile - tiles_.stages), Patience::kTwoSteps);
  }
  template <class NeighbourOf>
  [[nodiscard]] FERRY_SHARED bool await_chunks(int tile, int n, NeighbourOf neighbour_of) const {
    return op_.wait_for(
        n, neighbour_of,
        [&](Pigeonhole& hole) -> uint64_t& { return hole.filled[stage(tile)].epoch; }, epoch(tile),
        Patience::kTwoSteps);
  }

  // These two are signals, so they follow `complete`, and the first `sound` too. They have no
  // barrier.
  template <class NeighbourOf, class BytesOf>
  FERRY_SHARED void send(int tile, int n, NeighbourOf neighbour_of, BytesOf bytes_of) const {
    team_.beside(2, n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour == op_.reach.self()) {
        Pigeonhole::Chunk& filled = op_.hole(neighbour).filled[stage(tile)];
        filled.bytes = bytes_of(i);
        team_.release(op_.context.peer, filled.epoch, epoch(tile));
      } else if (neighbour >= 0) {
        op_.order(message(Message::kChunk, tile), neighbour, bytes_of(i));
      }
    });
  }
  // Gives back the stages that this team has read, if the batch of `tokens` will need them again.
  template <class NeighbourOf>
  FERRY_SHARED void drain(int tile, int tokens, int n, NeighbourOf neighbour_of) const {
    if (tile + tiles_.stages >= tiles_.count(tokens)) return;
    team_.beside(1, n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour == op_.reach.self()) {
        team_.release(op_.context.peer, op_.hole(neighbour).drained[stage(tile)], epoch(tile));
      } else {
        op_.order(message(Message::kDrained, tile), neighbour, 0);
      }
    });
  }

  // Numbers this rank's `tokens` within each node's chunk: every slot that has a row, or else only
  // a token's first on that node. For slot i of the tile, keys[i] is then its node or -1, and
  // numbers[i] its row.
  FERRY_SHARED void number(Span tokens, bool every_slot) const {
    const int topk = plan_.topk;
    team_.complete();  // Bulk copies share memory with Team::number.
    team_.beside(1, op_.reach.nodes, [&](int node) { scratch_.rows[node] = 0; });
    team_.each(tokens.count * topk, [&](int i) {
      const Route route = plan_.routes(tokens.begin)[i].unpacked();
      const int rank = rank_of(route, op_.context.rank);
      const bool rowless = rank < 0 || (every_slot && plan_.by_rank() && route.member != 0);
      scratch_.nodes[i] = rowless ? int16_t{-1} : op_.map.node[rank];
    });
    team_.each(tokens.count * topk, [&](int i) {
      bool first = true;
      for (int k = small_quotient(i, topk) * topk; k < i && !every_slot; ++k) {
        first = first && scratch_.nodes[k] != scratch_.nodes[i];
      }
      scratch_.keys[i] = first ? scratch_.nodes[i] : -1;
    });
    team_.number(scratch_.keys, tokens.count * topk, scratch_.rows, op_.reach.nodes,
                 scratch_.numbers);
  }

  // Negative for an unused slot, or one that `owner` cannot have planned.
  [[nodiscard]] FERRY_SHARED int rank_of(const Route& route, int owner) const {
    if (route.place >= plan_.places()) [[unlikely]] {
      op_.fail({Fault::kOutOfBounds, owner, {route.place, plan_.places()}});
      return -1;
    }
    return route.place < 0 ? -1 : plan_.rank_of(route.place);
  }

 private:
  [[nodiscard]] FERRY_SHARED int stage(int tile) const {
    return tile - quotient(tile, tiles_.stages) * tiles_.stages;
  }
  [[nodiscard]] FERRY_SHARED uint64_t epoch(int tile) const {
    return round_epoch(op_.sequence(), tile);
  }
  [[nodiscard]] FERRY_SHARED Message message(Message::Kind kind, int tile) const {
    return {kind, 0, static_cast<uint16_t>(stage(tile)), epoch(tile),
            stage(tile) * tiles_.stage_bytes};
  }

  const Across<Team>& op_;
  Team& team_;
  const Plan& plan_;
  const Tiles& tiles_;
  ChunkScratch& scratch_;
};

}  // namespace ferry
