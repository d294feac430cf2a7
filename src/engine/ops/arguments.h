// Checks a caller's arguments, and turns them into the kernels' arguments of protocol/args.h.
#pragma once

#include "core/tensor.h"
#include "engine/bootstrap/node.h"
#include "engine/group/placement.h"
#include "engine/protocol/args.h"

namespace ferry {

// Fills in everything that the send phase needs but the plan's memory. On return, `plan` describes
// the new plan, as far as it is known, or is a copy of the plan to repeat.
DispatchCall dispatch_call(const ferry_dispatch_args& args, const Node& node,
                           const ExpertCounts& expert_counts, ferry_plan& plan);

// Fills in everything but where the input lies in the heap, and an output that the caller omitted.
CombineCall combine_call(const ferry_combine_args& args, const Node& node);

// The kernels' view of a plan.
Plan tables_of(const ferry_plan& plan);
// Throws unless this rank can use the plan.
void require_own(const ferry_plan& plan, const Node& node);
void require_summable(const Matrix& x);
// Checks the caller's tensor of waiting times, and returns its data, or null if it is absent.
uint64_t* waits_of(const ferry_tensor& waited, const Node& node);

}  // namespace ferry
