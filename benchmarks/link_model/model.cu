// The intranode kernels on the model of cuda/link_hooks.cuh, and the calls by which
// benchmarks/nvlink.py sets it and proves it.
#include "cuda/driver.h"
#include "cuda/nvlink.h"
#include "engine/launch/kernels_intranode.cu"  // NOLINT(bugprone-suspicious-include)
#include "engine/launch/kernels_overlap.cu"    // NOLINT(bugprone-suspicious-include)

namespace ferry::cuda {
namespace {

int reported_gb_per_s = 0;  // NOLINT(*-avoid-non-const-global-variables)

constexpr int64_t kSegmentBytes = int64_t{256} << 20;
constexpr int64_t kRowsOffset = int64_t{2} << 20;

// Each warp copies its pieces of `bytes`, one after another.
template <int kLoads>
__global__ void plain_copy(const __grid_constant__ Context context, const std::byte* from,
                           std::byte* to, int bytes) {
  link_hooks::attach(context);
  constexpr int kPiece = kLoads * kColumnUnit;
  const int warps = static_cast<int>(blockDim.x / 32);
  const int first = static_cast<int>(blockIdx.x) * warps + warp_index();
  for (int at = first * kPiece; at < bytes; at += static_cast<int>(gridDim.x) * warps * kPiece) {
    copy_piece<uint4, kLoads>(SoleJob{{from, to}}, from, at, bytes);
  }
}

template <int kLoads>
double nanoseconds_to_copy(dim3 blocks, dim3 threads, const Context& context, const std::byte* from,
                           std::byte* to, int bytes) {
  const cudaLaunchConfig_t config{.gridDim = blocks, .blockDim = threads};
  const auto launch = [&] {
    check(cudaLaunchKernelEx(&config, plain_copy<kLoads>, context, from, to, bytes),
          "launch a copy");
  };
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "create an event");
  launch();
  cudaEventRecord(events[0]);
  launch();
  cudaEventRecord(events[1]);
  check(cudaEventSynchronize(events[1]), "run a copy");
  float milliseconds = 0;
  cudaEventElapsedTime(&milliseconds, events[0], events[1]);
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  return milliseconds * 1e6;
}

}  // namespace

int link_gb_per_s(const std::string& /*bus_id*/, int /*major*/) { return reported_gb_per_s; }

// `reported` is the link that new communicators find, and `gb_per_s` what each rank really gets.
extern "C" __attribute__((visibility("default"))) void ferry_set_link(int reported, double gb_per_s,
                                                                      int latency_ns) {
  reported_gb_per_s = reported;
  const link_hooks::Settings chosen{static_cast<float>(1 / gb_per_s),
                                    static_cast<uint32_t>(latency_ns)};
  check(cudaMemcpyToSymbol(link_hooks::settings, &chosen, sizeof chosen), "set the model");
}

// Gives the GB/s of a copy from a peer and of one to a peer, and the nanoseconds of a read that
// follows the last.
extern "C" __attribute__((visibility("default"))) void ferry_measure_link(double* results) {
  std::byte* memory = nullptr;
  check(cudaMalloc(&memory, 2 * kSegmentBytes), "allocate GPU memory");
  check(cudaMemset(memory, 0, 2 * kSegmentBytes), "zero GPU memory");
  const Context context{.peers = 2,
                        .window = {.staging_bytes = kSegmentBytes},
                        .own_segment = memory,
                        .segment = {memory, memory + kSegmentBytes}};
  std::byte* own = context.segment[0] + kRowsOffset;
  std::byte* peers = context.segment[1] + kRowsOffset;
  constexpr int kBytes = kSegmentBytes - kRowsOffset;
  constexpr int kBlocks = 32;
  constexpr int kReads = 1000;
  results[0] = kBytes / nanoseconds_to_copy<8>(kBlocks, kThreads, context, peers, own, kBytes);
  results[1] = kBytes / nanoseconds_to_copy<8>(kBlocks, kThreads, context, own, peers, kBytes);
  results[2] = nanoseconds_to_copy<1>(1, 32, context, peers, own, kReads * kColumnUnit) / kReads;
  cudaFree(memory);
}

}  // namespace ferry::cuda
