// Sizes a tile so that it fits the link's rings, the window and the kernels' tables.
#include "engine/ops/tiling.h"

#include "engine/protocol/scratch.h"

namespace ferry {
namespace {

// Large enough for a NIC's or a socket's full rate, and to make the proxy's work on it negligible.
// With its envelope it fits one of the link's TCP segments.
constexpr int64_t kChunkBytes = int64_t{500} << 10;

// The most room that one token takes in each of the places that limit a tile.
struct Footprint {
  int64_t in_chunk;
  int64_t in_window;
  int in_table;
  int chances;  // How many nodes a token can go to for each row of room that it takes in a chunk.
};

Tiles cut(const Node& node, const Plan& plan, const Footprint& token) {
  const Settings& settings = node.settings();
  const Topology::Extremes& most = node.extremes();
  settings.require_ring_for(token.in_chunk, most.neighbours);
  settings.require_room_for(token.in_window);

  // The cut must be the same on every rank, so it cannot follow a call's own num_sms.
  const int channels = node.cta_budget().for_call(plan.layout, 0).large;
  const int64_t room = settings.ring_bytes(most.neighbours) / token.in_chunk;
  const int64_t window = settings.window().staging_bytes;
  // A ring holds the tiles of about four rounds: two on their way, and two being drained.
  const int rounds = std::clamp(4 * channels / most.nodes, 4, kMaxChunks);
  // A chunk has room for every row of its tile, but most of those may go to other nodes.
  const int64_t sparseness = std::max(most.nodes / token.chances, 1);
  const int64_t wanted = std::max<int64_t>(
      std::min({kChunkBytes * sparseness / token.in_chunk, room / rounds,
                window / (channels * kStages * token.in_window), int64_t{kScatterRows},
                int64_t{kPlanSlots / plan.topk}, int64_t{kTableEntries / token.in_table}}),
      1);
  const int64_t stages = std::min<int64_t>(ceil_div(room, wanted), kMaxChunks);
  const int64_t largest = std::min(wanted, room / stages);
  const Tiles tiles{static_cast<int32_t>(largest), static_cast<int32_t>(stages),
                    largest * token.in_chunk};
  require(int64_t{tiles.count(plan.tokens)} * most.waves <= kMaxTokens, "there are ", plan.tokens,
          " tokens, but across these nodes the limit is ", kMaxTokens / most.waves * largest,
          ". Split the batch, or raise window_bytes");
  return tiles;
}

}  // namespace

Tiles cut_into_tiles(const Node& node, const DispatchCall& call) {
  const int topk = call.plan.topk;
  return cut(node, call.plan,
             {call.record().bytes, call.routes_bytes(1) + call.cell(), topk, topk});
}

Tiles cut_into_tiles(const Node& node, const CombineCall& call) {
  const int peers = node.extremes().peers;
  return cut(node, call.plan,
             {call.returns() * call.cell(),
              row_list_bytes(peers, call.returns_of_rank()) + call.cells_among(peers) * call.cell(),
              std::max(call.plan.topk + 2, peers), call.plan.topk / call.returns()});
}

}  // namespace ferry
