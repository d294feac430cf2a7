// The CUDA kernels' addresses. The intranode kernels are compiled apart from the internode ones and
// from those with masks, so that none pays in registers or code for another.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

// Each takes a Context, its Call and a cuda::BlockSetup.
struct Kernels {
  const void* dispatch;
  const void* combine;
  const void* control;
};

Kernels intranode_kernels();
Kernels masked_kernels();  // On one node, with masks.
Kernels internode_kernels();
const void* fingerprint_kernel();
const void* local_kernel();
const void* signals_kernel();

}  // namespace ferry
