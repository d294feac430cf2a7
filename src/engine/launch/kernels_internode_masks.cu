#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::internode_kernels_with_masks() { return kernels<true>(); }
