#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::internode_kernels() { return kernels<true, WithoutMasks<cuda::Cta>>(); }
