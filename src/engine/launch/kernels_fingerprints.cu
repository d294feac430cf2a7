#include "engine/launch/kernels.cuh"

const void* ferry::fingerprint_kernel() {
  return reinterpret_cast<const void*>(&ferry_kernel<false, FingerprintCall>);
}
