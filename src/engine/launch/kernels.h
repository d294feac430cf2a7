// The schedule's CUDA kernels. Those of one node are compiled apart from those across nodes, so
// that neither pays in registers or code for the other.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

// Each takes a Context, its Call and a cuda::BlockSetup.
struct Kernels {
  const void* dispatch;
  const void* combine;
  const void* control;
};

Kernels kernels_within_node();
Kernels kernels_across_nodes();
const void* kernel_for_prints();
const void* kernel_for_tables();

}  // namespace ferry
