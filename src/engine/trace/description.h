// What a trace says of its rank before any record.
#pragma once

#include "engine/bootstrap/node.h"

namespace ferry {

// The group's random identity is in it, so no two ranks' traces have the same name.
std::string trace_name(const Node& node);
// One line of JSON.
std::string describe_rank(const Node& node, bool fingerprints);

}  // namespace ferry
