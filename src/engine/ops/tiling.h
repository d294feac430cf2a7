// Chooses the tiles of an internode operation: the runs of tokens that each make one chunk for each
// node. Every rank makes the same choice for one shape.
#pragma once

#include "engine/bootstrap/node.h"
#include "engine/protocol/args.h"

namespace ferry {

// These throw if a token does not fit the window.
Tiles cut_into_tiles(const Node& node, const DispatchCall& call);
Tiles cut_into_tiles(const Node& node, const CombineCall& call);

}  // namespace ferry
