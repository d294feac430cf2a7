// The way into the link between nodes. Nothing is probed or loaded before this is called.
#pragma once

#include "core/link.h"

namespace ferry::net {

// Chooses a path, loads UCX and starts it on that path.
std::unique_ptr<Link> open_link(const LinkNeeds& needs);

}  // namespace ferry::net
