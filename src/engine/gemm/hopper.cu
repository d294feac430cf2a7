// Describes GEMMs' operands to the copy engine, and launches their kernel.
#include <array>

#include "engine/gemm/hopper.h"
#include "engine/gemm/kernel.cuh"

namespace ferry::cuda::gemm {
namespace {

struct Axis {
  int64_t length;
  int64_t stride;  // In elements.
  int box;
};

// The first axis is contiguous, and a box has one block of it.
template <class Shape>
CUtensorMap describe(const void* data, int64_t contiguous, const std::array<Axis, 3>& outer) {
  std::array<cuuint64_t, 4> lengths{static_cast<cuuint64_t>(contiguous)};
  std::array<cuuint64_t, 3> strides{};
  std::array<cuuint32_t, 4> box{Shape::kBlock};
  constexpr std::array<cuuint32_t, 4> kEveryElement{1, 1, 1, 1};
  for (size_t i = 0; i < outer.size(); ++i) {
    lengths[i + 1] = std::max<int64_t>(outer[i].length, 1);
    strides[i] = outer[i].stride * Shape::kElementBytes;
    box[i + 1] = outer[i].box;
  }
  constexpr CUtensorMapDataType kType =
      Shape::kInFp8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  CUtensorMap map;
  check(driver().encode_tensor_map(&map, kType, lengths.size(), const_cast<void*>(data),
                                   lengths.data(), strides.data(), box.data(), kEveryElement.data(),
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe an operand of the experts");
  return map;
}

// For an operand whose rows are the inner dimension. The last axis chooses the first row.
template <class Shape>
CUtensorMap describe_across(const void* data, int64_t rows, int64_t columns, Axis start) {
  return describe<Shape>(
      data, kGemmBlock,
      {{{rows, columns, Shape::kStageDepth}, {columns / kGemmBlock, kGemmBlock, 2}, start}});
}

template <class Shape>
CUtensorMap describe_a(const GemmCall& call, int height) {
  const int64_t width = call.width;
  const Axis unused{1, width, 1};
  return Shape::kOfWeights
             ? describe_across<Shape>(call.a, call.rows, width, {call.rows, width, 1})
             : describe<Shape>(call.a, width, {{{call.rows, width, height / 2}, unused, unused}});
}

template <class Shape>
CUtensorMap describe_b(const GemmCall& call) {
  const int64_t width = call.width;
  const int64_t columns = call.columns;
  const int64_t matrix = width * columns;
  constexpr int kBlock = Shape::kBlock;
  if (Shape::kOfWeights)
    return describe_across<Shape>(call.b, call.rows, columns, {call.rows, columns, 1});
  if (Shape::kAcrossB)
    return describe_across<Shape>(call.b, width, columns, {call.experts, matrix, 1});
  if (Shape::kOfGates) {
    return describe<Shape>(
        call.b, width, {{{columns, width, kBlock}, {2, matrix, 2}, {call.experts, 2 * matrix, 1}}});
  }
  return describe<Shape>(call.b, width,
                         {{{kBlock, width, kBlock},
                           {columns / kBlock, kBlock * width, 2},
                           {call.experts, matrix, 1}}});
}

template <class Shape, class Maps>
void describe_operands(const GemmCall& call, Maps& maps) {
  maps.b = describe_b<Shape>(call);
  const int lowest = Shape::kOfWeights ? Shape::kMostRows : kRowStep;
  for (int height = lowest; height <= Shape::kMostRows; height += kRowStep)
    maps.a[height / kRowStep - 1] = describe_a<Shape>(call, height);
}

template <class Shape>
Gemms<Shape> describe_gemms(GemmCalls calls) {
  Gemms<Shape> gemms{.calls = {calls[0]}, .count = static_cast<int>(calls.size())};
  describe_operands<Shape>(calls[0], gemms.maps[0]);
  if constexpr (Shape::kMostGemms > 1) {
    if (calls.size() > 1) {
      gemms.calls[1] = calls[1];
      describe_operands<typename Shape::Second>(calls[1], gemms.maps[1]);
    }
  }
  return gemms;
}

template <class F>
void for_each_shape(F f) {
  f(Shape<GemmCall::kGateUp>{});
  f(Shape<GemmCall::kDown>{});
  f(Shape<GemmCall::kGateUpGradient>{});
  f(Shape<GemmCall::kRowGradient>{});
  f(Shape<GemmCall::kWeightGradient>{});
  f(Shape<GemmCall::kGateUpInFp8>{});
  f(Shape<GemmCall::kDownInFp8>{});
}

}  // namespace

void load_kernels(const GpuDevice& device) {
  for_each_shape([&]<class Shape>(Shape) {
    device.load_kernel(reinterpret_cast<const void*>(&ferry_gemm<Shape>),
                       sizeof(SharedMemory<Shape>));
  });
}

void launch(const GpuDevice& device, GemmCalls calls, int sms, cudaStream_t stream) {
  const ContextGuard guard(device.gpu());
  for_each_shape([&]<class Shape>(Shape) {
    if (calls[0].kind != Shape::kKind) return;
    // The next launch starts only once every block of this one has, even those with no tile.
    int64_t pairs = 0;
    for (const GemmCall& call : calls)
      pairs += TileOrder(call, Shape::kMostRows, Shape::kRowUnit).most_pairs();
    const auto clusters = std::max<int64_t>(std::min<int64_t>(sms / kBlocksInCluster, pairs), 1);
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{.gridDim = dim3(clusters * kBlocksInCluster),
                                    .blockDim = dim3(kThreads),
                                    .dynamicSmemBytes = sizeof(SharedMemory<Shape>),
                                    .stream = stream,
                                    .attrs = &early,
                                    .numAttrs = device.supports_pdl() ? 1U : 0U};
    check(cudaLaunchKernelEx(&config, ferry_gemm<Shape>, describe_gemms<Shape>(calls)),
          "launch a GEMM");
  });
}

}  // namespace ferry::cuda::gemm
