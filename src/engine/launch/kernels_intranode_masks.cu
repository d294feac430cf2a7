#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::intranode_kernels_with_masks() { return kernels<false>(); }
