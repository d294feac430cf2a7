// The CUDA kernels' addresses. The intranode kernels are compiled apart from the internode ones,
// and each with and without masks, so that none pays in registers or code for another.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

// Each takes a Context, its Call and a cuda::BlockSetup.
struct Kernels {
  const void* dispatch;
  const void* combine;
  const void* control;
};

// Those that run beside the experts' GEMMs. Like those, they are compiled for Hopper alone.
struct OverlapKernels {
  const void* dispatch;
  const void* combine;
  const void* lone_combine;
};

OverlapKernels overlap_kernels();
Kernels intranode_kernels();
Kernels internode_kernels();
Kernels intranode_kernels_with_masks();
Kernels internode_kernels_with_masks();
const void* fingerprint_kernel();
const void* local_kernel();
const void* signals_kernel();

}  // namespace ferry
