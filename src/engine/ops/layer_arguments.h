// Checks what the layer's calls take beyond the arguments of a dispatch.
#pragma once

#include "engine/protocol/gemm_args.h"

namespace ferry {

struct Mlps {
  int experts;
  int hidden;
  int intermediate;
  const void* gate_up;
  const void* down;
  const Bf16* gate_up_bias;
  const Bf16* down_bias;
  Activation activation;
  bool in_fp8;  // Only then are there scales.
  const float* gate_up_scales;
  const float* down_scales;
};

// Each is null unless it is wanted.
struct MlpGradients {
  Bf16* gate_up;
  Bf16* down;
  Bf16* gate_up_bias;
  Bf16* down_bias;
};

struct BackwardOperands {
  Mlps mlps;
  const Bf16* rows;
  Bf16* gate_and_up;
  MlpGradients gradients;
};

// `experts` is how many this rank holds.
Mlps read_forward(const ferry_experts_args& args, int experts);
BackwardOperands read_backward(const ferry_experts_backward_args& args);

}  // namespace ferry
