// A host with eight GPUs, as one process sees it through the CUDA driver, the runtime and NVML.
// Its GPUs' memory is host memory, and its kernels do not run.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <set>
#include <vector>

namespace ferry::mock {

inline constexpr int kHost = -1;  // In place of a GPU's number, as the location of memory.

// The defaults are an HGX H100's. GPUs go by their numbers in the host, not by their ordinals.
struct Machine {
  std::vector<int> visible{0, 1, 2, 3, 4, 5, 6, 7};
  int island = 8;  // So many consecutive GPUs have peer access to each other.
  int driver_version = CUDART_VERSION;
  int major = 9;
  int minor = 0;
  int shared_bytes = 227 << 10;
  bool coherent = false;  // Its link to the host is coherent, as on Grace.
  int writes_ordering = cudaGPUDirectRDMAWritesOrderingOwner;
  int flush_options = cudaFlushGPUDirectRDMAWritesOptionHost;
  cudaError_t load_error = cudaSuccess;  // What loading a kernel gives.
  struct {
    int cluster = 0;  // The last byte of its UUID.
    int clique = 0;
    int state = 3;  // Completed.
    int status = 0;
  } fabric;
  std::function<void(const cudaLaunchConfig_t& config, void** arguments)> on_launch;
  std::function<bool(int location, size_t bytes)> refuses;  // An allocation, for lack of memory.
  const void* unreachable = nullptr;  // GPU memory that is mapped here gets no page tables.

  // What the process has done.
  std::set<int> contexts;      // The GPUs on which it has opened a context.
  std::vector<int> allocated;  // The location of each allocation that it has made to share.
};

Machine& machine();

// Does as a call of the runtime does: a thread with no current context gets that of ordinal 0.
void need_context();

}  // namespace ferry::mock
