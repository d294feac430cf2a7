#include "engine/launch/kernels.cuh"

const void* ferry::local_kernel() {
  return reinterpret_cast<const void*>(&ferry_kernel<false, LocalCall>);
}
