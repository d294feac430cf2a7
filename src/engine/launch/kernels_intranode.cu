#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::intranode_kernels() { return kernels<false, WithoutMasks<cuda::Cta>>(); }
