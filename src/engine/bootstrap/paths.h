// Tells the user how a rank reaches each other one.
#pragma once

#include "engine/bootstrap/node.h"

namespace ferry {

// The result's text lives as long as the node does.
ferry_path path_to(const Node& node, int rank);

// Logs each path, and warns if this is the first rank to do without RDMA for its reason.
// `fallbacks` has a hash of each rank's reason.
void announce_paths(const Node& node, std::span<const uint64_t> fallbacks);

}  // namespace ferry
