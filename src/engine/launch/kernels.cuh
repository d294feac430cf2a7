// The one __global__ function, which wraps kernels/run.h. Each kernels_*.cu instantiates some of
// it.
#pragma once

#include "cuda/cta.cuh"
#include "engine/kernels/local/trace_samples.h"
#include "engine/kernels/run.h"
#include "engine/launch/kernels.h"

namespace ferry {

template <class Call>
__device__ __forceinline__ bool is_low_latency(const Call& call) {
  if constexpr (requires { call.low_latency; }) return call.low_latency;
  return false;
}

// A block takes all of an SM's registers, so a launch occupies as many SMs as it has blocks.
template <bool kInternode, class Call, class Cta = cuda::Cta>
__global__ __launch_bounds__(cuda::kThreads,
                             1) void ferry_kernel(const __grid_constant__ Context context,
                                                  const __grid_constant__ Call call,
                                                  const cuda::BlockSetup setup) {
  Cta cta(setup);
  cuda::link_hooks::attach(context);
  constexpr bool kOverlapped = std::is_same_v<Call, OverlappedCombineCall>;
  // Once this launch has its SMs, the GEMM behind it may take the rest.
  if constexpr (kOverlapped) {
    if (call.leads) cta.pdl_trigger();
  }
  // The low-latency schedule calls pdl_wait itself, once it has done all that needs no memory.
  if (kInternode || !is_low_latency(call) || context.traced()) cta.pdl_wait();
  if constexpr (kOverlapped) {
    if (!call.runs(context.control().state.overlap)) return;
  }
  // The first CTAs plan and the last writes the header, so the middle one has the most slack.
  if (CollectiveCall<Call> && context.traced() && cta.index() == cta.count() / 2) [[unlikely]]
    take_sample(cta, context);
  run<kInternode>(cta, context, call);
  // The last CTA to arrive is the last to end, and by then the sample has been taken.
  if (CollectiveCall<Call> && context.traced()) [[unlikely]] {
    if (cta.count() == 1 || cuda::block_state.arrival.last) record_end(cta, context);
  }
}

template <bool kInternode, class Cta = cuda::Cta>
Kernels kernels() {
  return {reinterpret_cast<const void*>(&ferry_kernel<kInternode, DispatchCall, Cta>),
          reinterpret_cast<const void*>(&ferry_kernel<kInternode, CombineCall, Cta>),
          reinterpret_cast<const void*>(&ferry_kernel<kInternode, ControlCall, Cta>)};
}

}  // namespace ferry
