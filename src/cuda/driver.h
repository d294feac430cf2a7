// The CUDA driver, loaded on first use. Ferry does not link to it.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

namespace ferry::cuda {

// Throw an environment error that reads "cannot <doing>: <why>", and then gives any advice.
void check(cudaError_t status, const char* doing, std::string_view advice = {});
void check(CUresult status, const char* doing, std::string_view advice = {});

// The remedy where a launcher has hidden the other ranks' GPUs from each rank.
inline constexpr std::string_view kShowEveryGpu =
    "Let every rank see all of the job's GPUs on its host, and choose its own by its local rank. "
    "Under Slurm, whose --gpus-per-task hides the others, add --gpu-bind=none and use "
    "cuda:$SLURM_LOCALID. Do not give each rank its own CUDA_VISIBLE_DEVICES or container";

struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuDeviceGet) device_get;
  decltype(&cuDeviceGetAttribute) device_attribute;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context;
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuMemGetAllocationGranularity) granularity;
  decltype(&cuMemCreate) create;
  decltype(&cuMemRelease) release;
  decltype(&cuMemExportToShareableHandle) export_handle;
  decltype(&cuMemImportFromShareableHandle) import_handle;
  decltype(&cuMemAddressReserve) reserve;
  decltype(&cuMemAddressFree) unreserve;
  decltype(&cuMemMap) map;
  decltype(&cuMemUnmap) unmap;
  decltype(&cuMemSetAccess) set_access;
  decltype(&cuStreamWaitValue32) wait_value;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  CUresult (*record_context)(CUcontext, CUevent);  // cuCtxRecordEvent. Null before CUDA 12.5.
};

// Throws, with the remedy, if there is no usable driver or no GPU.
const Driver& driver();

// A device's primary context, which the frameworks use too.
struct Gpu {
  int index;
  CUcontext context;

  // A negative index means the thread's current device.
  static Gpu open(int index);
};

// Makes a GPU's context current for a scope, without creating a context on any other GPU.
class ContextGuard {
 public:
  explicit ContextGuard(const Gpu& gpu);
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard();

 private:
  bool pushed_ = false;
};

// A ContextGuard that also puts the thread in relaxed capture mode. It is for calls that belong to
// no graph, but would otherwise invalidate a capture that is under way.
class RelaxedCaptureGuard {
 public:
  explicit RelaxedCaptureGuard(const Gpu& gpu);
  RelaxedCaptureGuard(const RelaxedCaptureGuard&) = delete;
  RelaxedCaptureGuard& operator=(const RelaxedCaptureGuard&) = delete;
  ~RelaxedCaptureGuard();

 private:
  ContextGuard context_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace ferry::cuda
