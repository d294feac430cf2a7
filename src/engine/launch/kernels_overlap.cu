#include "engine/launch/kernels.cuh"

ferry::OverlapKernels ferry::overlap_kernels() {
  using Cta = WithoutMasks<cuda::Cta>;
  return {reinterpret_cast<const void*>(&ferry_kernel<false, PulledDispatchCall, Cta>),
          reinterpret_cast<const void*>(&ferry_kernel<false, OverlappedCombineCall, Cta>),
          reinterpret_cast<const void*>(&ferry_kernel<false, LoneCombineCall, Cta>)};
}
