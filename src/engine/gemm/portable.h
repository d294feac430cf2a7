// The grouped GEMMs on a CPU, with the GPU's tiles and epilogues around plain loops. They are for
// checking a program, and far slower than a framework's GEMMs.
#pragma once

#include "engine/protocol/gemm_args.h"

namespace ferry::cpu {

// Computes the share of one of `threads`.
void multiply(const GemmCall& call, int thread, int threads);

}  // namespace ferry::cpu
