#pragma once

#include "cuda/team.cuh"
#include "engine/kernels.h"
#include "engine/schedule/schedule.h"

namespace ferry {

// A block takes all of an SM's registers, so the grid's size is the number of SMs.
template <bool kAcross, class Call>
__global__ __launch_bounds__(cuda::kThreads,
                             1) void ferry_kernel(const __grid_constant__ Context context,
                                                  const __grid_constant__ Call call,
                                                  const cuda::BlockSetup setup) {
  cuda::Team team(setup);
  cuda::ptx::wait_for_previous_kernel();
  run<kAcross>(team, context, call);
}

template <bool kAcross>
Kernels kernels() {
  return {reinterpret_cast<const void*>(&ferry_kernel<kAcross, DispatchCall>),
          reinterpret_cast<const void*>(&ferry_kernel<kAcross, CombineCall>),
          reinterpret_cast<const void*>(&ferry_kernel<kAcross, ControlCall>)};
}

}  // namespace ferry
