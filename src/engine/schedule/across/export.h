// The owner's side of a dispatch across nodes: packs a tile into a chunk for each other node.
#pragma once

#include "engine/schedule/across/chunks.h"

namespace ferry {

// The rows of a chunk's records.
FERRY_SHARED Region records_at(const DispatchCall& call, std::byte* chunk, int rows) {
  const int64_t pitch = call.record().bytes;
  return {
      chunk, pitch, chunk + scales_in_cell(call.format.bytes), pitch, call.format.scale_bytes, 0,
      0,     rows};
}

// Each row is read, and quantised, once.
template <class Team>
FERRY_SHARED void export_tile(const Across<Team>& op, const DispatchCall& call,
                              const DispatchScratch& scratch, const RelayScratch& relay, int tile) {
  const Plan& plan = call.plan;
  const Span tokens = call.tiles.span(plan.tokens, tile);
  const Chunks<Team> chunks(op, plan, call.tiles, *relay.chunk);
  const int home = op.reach.node;
  const auto relay_on = [&](int node) { return node == home ? -1 : op.map.relay[node]; };
  if (tokens.count == 0 || !chunks.await_room(tile, op.reach.nodes, relay_on)) return;

  chunks.number(tokens, /*every_slot=*/false);
  const Record record = call.record();
  op.team.beside(1, op.reach.nodes, [&](int node) {
    relay.exits[node] =
        node == home ? call.x
                     : records_at(call, chunks.outgoing(op.map.relay[node], tile), tokens.count);
  });
  op.team.each(tokens.count * plan.topk, [&](int i) {
    const int token = quotient(i, plan.topk);
    const int node = relay.chunk->keys[i] == home ? -1 : relay.chunk->keys[i];
    if (i == token * plan.topk) scratch.fixed->from[token] = {home, tokens.begin + token};
    scratch.fixed->to[i] = {node, node < 0 ? 0 : relay.chunk->numbers[i]};
    if (node < 0) return;
    std::byte* at =
        chunks.outgoing(op.map.relay[node], tile) + relay.chunk->numbers[i] * record.bytes;
    const Route* routes = plan.routes(tokens.begin + token);
    repeat(plan.topk,
           [&](int k) { reinterpret_cast<Route*>(at + record.routes_offset)[k] = routes[k]; });
    *reinterpret_cast<int32_t*>(at + record.token_offset) = token;
  });
  op.team.scatter({relay.exits, scratch.fixed->from, scratch.fixed->to, tokens.count, plan.topk,
                   call.format, call.quantize, /*bulk=*/true});
  chunks.send(tile, op.reach.nodes, relay_on,
              [&](int node) { return relay.chunk->rows[node] * record.bytes; });
}

}  // namespace ferry
