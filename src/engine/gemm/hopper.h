// The host's side of Hopper's grouped GEMMs.
#pragma once

#include "cuda/device.h"
#include "engine/protocol/gemm_args.h"

namespace ferry::cuda::gemm {

void load_kernels(const GpuDevice& device);
// Takes up to `sms` SMs, and at least two.
void launch(const GpuDevice& device, GemmCalls calls, int sms, cudaStream_t stream);

}  // namespace ferry::cuda::gemm
