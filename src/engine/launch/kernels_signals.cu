#include "engine/launch/kernels.cuh"

const void* ferry::signals_kernel() {
  return reinterpret_cast<const void*>(&ferry_kernel<false, SignalledCall>);
}
