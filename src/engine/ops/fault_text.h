// Puts a fault into words: the culprit, the offending value and what to do.
#pragma once

#include "engine/bootstrap/node.h"

namespace ferry {

const char* op_name(int64_t op);
Error explain(const Fault& fault, const Node& node);

// For the end of a message: who is in which operation, if the ranks are out of step. Empty on a
// rank that only heard of that from another.
std::string list_operations(const Fault& fault, const Node& node);

}  // namespace ferry
