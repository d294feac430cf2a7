// Puts a fault into words: the culprit, the offending value and what to do.
#pragma once

#include "engine/bootstrap/node.h"

namespace ferry {

const char* op_name(int64_t op);
Error explain(const Fault& fault, const Node& node);

// Says which ranks are in which operation, if they are out of step, for the end of a message. It is
// empty on a rank that only heard of the fault from another.
std::string list_operations(const Fault& fault, const Node& node);

}  // namespace ferry
