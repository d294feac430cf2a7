// Starts UCX on a path that has been chosen, or on TCP if UCX cannot take it.
#pragma once

#include "net/probe/choice.h"

namespace ferry::net::ucx {

// Follows FERRY_GPUDIRECT and FERRY_UCX.
std::unique_ptr<Link> open(const LinkNeeds& needs, Choice choice);

}  // namespace ferry::net::ucx
