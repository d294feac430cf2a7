#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::masked_kernels() { return kernels<false>(); }
