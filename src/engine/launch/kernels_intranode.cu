#include "engine/launch/kernels.cuh"

ferry::Kernels ferry::kernels_within_node() { return kernels<false>(); }
