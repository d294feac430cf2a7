// The host's side of the fused layer: a dispatch, the experts' GEMMs and a combine, in one call.
#pragma once

#include "engine/ops/combine.h"
#include "engine/ops/dispatch.h"

namespace ferry {

struct LayerParts {
  const Node& node;
  Executor& executor;
  Sequencer& sequencer;
  Heap& heap;
  Dispatcher& dispatcher;
  Combiner& combiner;
  int local_experts;
};

ferry_experts_result run_experts(const LayerParts& parts, const ferry_experts_args& args,
                                 ferry_stream stream);
void run_experts_backward(const LayerParts& parts, const ferry_experts_backward_args& args,
                          ferry_stream stream);

}  // namespace ferry
