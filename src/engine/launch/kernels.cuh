#pragma once

#include "cuda/cta.cuh"
#include "engine/kernels/local/trace_samples.h"
#include "engine/kernels/run.h"
#include "engine/launch/kernels.h"

namespace ferry {

template <class Call>
inline constexpr bool kTakesTurns =
    std::is_same_v<Call, DispatchCall> || std::is_same_v<Call, CombineCall> ||
    std::is_same_v<Call, ControlCall>;

template <class Call>
__device__ __forceinline__ bool is_express(const Call& call) {
  if constexpr (requires { call.express; }) return call.express;
  return false;
}

// A block takes all of an SM's registers, so the grid's size is the number of SMs.
template <bool kAcross, class Call>
__global__ __launch_bounds__(cuda::kThreads,
                             1) void ferry_kernel(const __grid_constant__ Context context,
                                                  const __grid_constant__ Call call,
                                                  const cuda::BlockSetup setup) {
  cuda::Team team(setup);
  // The express schedule does this itself, once it has done all that needs no memory.
  if (kAcross || !is_express(call) || context.traced()) team.follow_previous_launch();
  // The first teams plan and the last writes the header, so the middle one has the most slack.
  if (kTakesTurns<Call> && context.traced() && team.index() == team.count() / 2) [[unlikely]]
    take_reading(team, context);
  run<kAcross>(team, context, call);
  // The last team to meet the others is the last to end, and by then the reading has been taken.
  if (kTakesTurns<Call> && context.traced()) [[unlikely]] {
    if (team.count() == 1 || cuda::block_state.meeting.last) note_end(team, context);
  }
}

template <bool kAcross>
Kernels kernels() {
  return {reinterpret_cast<const void*>(&ferry_kernel<kAcross, DispatchCall>),
          reinterpret_cast<const void*>(&ferry_kernel<kAcross, CombineCall>),
          reinterpret_cast<const void*>(&ferry_kernel<kAcross, ControlCall>)};
}

}  // namespace ferry
