#include "engine/launch/kernels.cuh"

const void* ferry::kernel_for_prints() {
  return reinterpret_cast<const void*>(&ferry_kernel<false, PrintCall>);
}
