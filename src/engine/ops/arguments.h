// Checks a caller's arguments, and turns them into the schedule's.
#pragma once

#include "core/tensor.h"
#include "engine/bootstrap/node.h"
#include "engine/group/placement.h"
#include "engine/protocol/args.h"

namespace ferry {

// Fills in everything that the send step needs but the plan's memory. `plan` describes the new
// plan, as far as it is known, or is a copy of the one to repeat.
DispatchCall dispatch_call(const ferry_dispatch_args& args, const Node& node,
                           const ExpertCounts& expert_counts, ferry_plan& plan);

// Fills in everything but where the input lies in the heap, and an output that the caller omitted.
CombineCall combine_call(const ferry_combine_args& args, const Node& node);

Plan tables_of(const ferry_plan& plan);
// Throws unless this rank can use the plan.
void require_own(const ferry_plan& plan, const Node& node);
void require_summable(const Matrix& x);
// Null if it is absent.
uint64_t* waits_of(const ferry_tensor& waited, const Node& node);

}  // namespace ferry
