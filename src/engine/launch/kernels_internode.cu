#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::kernels_across_nodes() { return kernels<true>(); }
