#include "engine/launch/kernels.cuh"

const void* ferry::kernel_for_tables() {
  return reinterpret_cast<const void*>(&ferry_kernel<false, TableCall>);
}
