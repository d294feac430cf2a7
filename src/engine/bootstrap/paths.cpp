// Describes the path to each rank, for ferry_get_path and for the log.
#include "engine/bootstrap/paths.h"

#include <algorithm>

namespace ferry {

ferry_path path_to(const Node& node, int rank) {
  const Topology& topology = node.topology();
  require(rank >= 0 && rank < topology.ranks(), "rank is ", rank, ", but the group has ",
          topology.ranks(), " ranks");
  ferry_path path{.size = sizeof path, .node = topology.node_of(rank), .via = rank};
  if (path.node == topology.node_of(node.rank())) {
    path.transport = rank == node.rank() ? "self" : "shared memory";
    return path;
  }
  path.via = topology.relay(node.rank(), path.node);
  const Transport& transport = node.network()->transport(path.via);
  path.transport = transport.name.c_str();
  path.rdma = transport.rdma ? 1 : 0;
  return path;
}

void announce_paths(const Node& node, std::span<const uint64_t> fallbacks) {
  const Network& network = *node.network();
  const int me = node.rank();
  const std::string& fallback = network.traits().fallback;
  if (!fallback.empty() && std::ranges::find(fallbacks, fallbacks[me]) - fallbacks.begin() == me) {
    log_warning_once(fallback, text("rank ", me, " uses TCP between nodes: ", fallback));
  }
  if (!logs_info()) return;
  log_info(text("rank ", me, " is on node ", node.topology().node_of(me), " of ",
                node.topology().nodes(), ", and gives ", network.traits().library, " ",
                network.describe().memory, " memory",
                fallback.empty() ? "" : ". It has no RDMA: " + fallback));
  for (int rank = 0; rank < node.topology().ranks(); ++rank) {
    const ferry_path path = path_to(node, rank);
    if (path.node == node.topology().node_of(me)) continue;
    log_info(text("rank ", me, " reaches rank ", rank, " over ", path.transport,
                  path.via == rank ? "" : text(", through rank ", path.via), ": it is on node ",
                  path.node));
  }
}

}  // namespace ferry
