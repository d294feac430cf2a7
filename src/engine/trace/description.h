// What a trace says of its rank before any record.
#pragma once

#include "engine/bootstrap/node.h"

namespace ferry {

// The file's name. It has the group's random identity and the rank, so no two traces share one.
std::string trace_name(const Node& node);
// The file's header, as one line of JSON.
std::string describe_rank(const Node& node, bool fingerprints);

}  // namespace ferry
