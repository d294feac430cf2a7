// Counts a GPU's active NVLinks through NVML, which comes with the driver. GPUs of one generation
// differ: an H100 has 18, an H800 has 8, and most PCIe cards have none.
#include "cuda/nvlink.h"

#include <dlfcn.h>

#include <optional>

namespace ferry::cuda {
namespace {

constexpr int kMostLinks = 18;
constexpr int kPcieGbPerS = 50;

enum Result : int { kSuccess = 0, kNoSuchLink = 2, kNotSupported = 3, kMissing = 13 };

// Empty where NVML cannot say, as in a container that was given only the compute libraries.
std::optional<int> active_links(const std::string& bus_id) {
  static void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto call = [](const char* name, auto... arguments) {
    void* function = nvml != nullptr ? ::dlsym(nvml, name) : nullptr;
    if (function == nullptr) return kMissing;
    return reinterpret_cast<Result (*)(decltype(arguments)...)>(function)(arguments...);
  };
  static const Result started = call("nvmlInit_v2");
  void* gpu = nullptr;
  if (started != kSuccess ||
      call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &gpu) != kSuccess) {
    return {};
  }
  int links = 0;
  for (unsigned link = 0; link < kMostLinks; ++link) {
    int active = 0;
    const Result result = call("nvmlDeviceGetNvLinkState", gpu, link, &active);
    if (result == kSuccess && active != 0) ++links;
    if (result != kSuccess && result != kNoSuchLink && result != kNotSupported) return {};
  }
  return links;
}

}  // namespace

// A link signals at 25 GB/s, or 50 from Blackwell on, and a copy gets about 82% of that.
int link_gb_per_s(const std::string& bus_id, int major) {
  const int links = active_links(bus_id).value_or(major >= 9 ? kMostLinks : 12);
  return links == 0 ? kPcieGbPerS : links * (major >= 10 ? 50 : 25) * 82 / 100;
}

}  // namespace ferry::cuda
