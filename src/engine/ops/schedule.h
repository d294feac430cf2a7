// Which way a call goes, as far as the host can tell: whether its batch is small, and whether the
// low-latency schedule may try it.
#pragma once

#include "engine/bootstrap/node.h"
#include "engine/protocol/args.h"

namespace ferry {

// These set Header::small or CombineCall::small_tokens, the tiles, and what the call has missed.
// They throw if the window cannot carry even one token.
void choose_schedule(const Node& node, const ferry_plan& plan, DispatchCall& call);
void choose_schedule(const Node& node, const ferry_plan& plan, CombineCall& call);

// For one launch, once its tensors are known. Between nodes this only chooses the row movers.
bool suits_low_latency(const DispatchCall& call);
bool suits_low_latency(const CombineCall& call);

}  // namespace ferry
