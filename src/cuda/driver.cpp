// Loads libcuda with dlopen, turns CUDA's errors into Ferry's, and switches contexts.
#include "cuda/driver.h"

#include <dlfcn.h>

#include "core/error.h"
#include "core/system.h"

namespace ferry::cuda {
namespace {

constexpr const char* kOrUseTheCpu = ", or use device=\"cpu\"";

[[noreturn]] void fail(const char* doing, const char* why, int code, std::string_view advice) {
  blame_environment("cannot ", doing, ": ", why, " (CUDA error ", code, ")",
                    advice.empty() ? "" : ". ", advice);
}

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version == 0) {
    blame_environment(
        "CUDA is unavailable: there is no NVIDIA driver (libcuda.so.1). Install one, ",
        "pass the GPU into the container", kOrUseTheCpu);
  }
  if (status == cudaErrorInsufficientDriver) {
    blame_environment("CUDA is unavailable: the driver supports CUDA ", version / 1000,
                      ", but Ferry was built with CUDA ", CUDART_VERSION / 1000,
                      ". Upgrade the driver, rebuild Ferry", kOrUseTheCpu);
  }
  blame_environment("CUDA is unavailable: ", cudaGetErrorString(status),
                    ". Check nvidia-smi and CUDA_VISIBLE_DEVICES ('",
                    env_var("CUDA_VISIBLE_DEVICES"), "')", kOrUseTheCpu);
}

Driver load_driver() {
  count_gpus();
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  Driver functions{};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(library != nullptr ? ::dlsym(library, name) : nullptr);
    if (function == nullptr) blame_environment("the CUDA driver lacks ", name, "; upgrade it");
  };
  find(functions.error_string, "cuGetErrorString");
  find(functions.device_get, "cuDeviceGet");
  find(functions.device_attribute, "cuDeviceGetAttribute");
  find(functions.retain_primary_context, "cuDevicePrimaryCtxRetain");
  find(functions.current_context, "cuCtxGetCurrent");
  find(functions.push_context, "cuCtxPushCurrent_v2");
  find(functions.pop_context, "cuCtxPopCurrent_v2");
  find(functions.granularity, "cuMemGetAllocationGranularity");
  find(functions.create, "cuMemCreate");
  find(functions.release, "cuMemRelease");
  find(functions.export_handle, "cuMemExportToShareableHandle");
  find(functions.import_handle, "cuMemImportFromShareableHandle");
  find(functions.reserve, "cuMemAddressReserve");
  find(functions.unreserve, "cuMemAddressFree");
  find(functions.map, "cuMemMap");
  find(functions.unmap, "cuMemUnmap");
  find(functions.set_access, "cuMemSetAccess");
  find(functions.wait_value, "cuStreamWaitValue32_v2");
  find(functions.encode_tensor_map, "cuTensorMapEncodeTiled");
  functions.record_context =
      reinterpret_cast<decltype(Driver::record_context)>(::dlsym(library, "cuCtxRecordEvent"));
  return functions;
}

}  // namespace

void check(cudaError_t status, const char* doing, std::string_view advice) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  fail(doing, cudaGetErrorString(status), status, advice);
}

void check(CUresult status, const char* doing, std::string_view advice) {
  if (status == CUDA_SUCCESS) return;
  const char* why = nullptr;
  driver().error_string(status, &why);
  fail(doing, why != nullptr ? why : "unknown", status, advice);
}

const Driver& driver() {
  static const Driver functions = load_driver();
  return functions;
}

Gpu Gpu::open(int index) {
  const Driver& api = driver();
  if (index < 0) check(cudaGetDevice(&index), "find the current GPU");
  const int count = count_gpus();
  if (index >= count) {
    blame_environment(
        "device is cuda:", index, ", but only ", count, " are visible",
        count == 1 ? text(". The launcher may have hidden others. ", kShowEveryGpu) : "");
  }
  CUdevice device = 0;
  check(api.device_get(&device, index), "find the GPU");
  // Never released, like the runtime's own reference: tensors may outlive every communicator.
  CUcontext context = nullptr;
  check(api.retain_primary_context(&context, device), "open the GPU");
  return {index, context};
}

ContextGuard::ContextGuard(const Gpu& gpu) {
  CUcontext current = nullptr;
  driver().current_context(&current);
  pushed_ = current != gpu.context && driver().push_context(gpu.context) == CUDA_SUCCESS;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver.
ContextGuard::~ContextGuard() {
  CUcontext popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

RelaxedCaptureGuard::RelaxedCaptureGuard(const Gpu& gpu) : context_(gpu) {
  cudaThreadExchangeStreamCaptureMode(&mode_);
}

RelaxedCaptureGuard::~RelaxedCaptureGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }

}  // namespace ferry::cuda
