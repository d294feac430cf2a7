// Counts a GPU's active NVLinks through NVML, which comes with the driver. GPUs of one generation
// differ: an H100 has 18, an H800 has 8, and most PCIe cards have none.
#include "cuda/nvlink.h"

#include <dlfcn.h>

#include <optional>

namespace ferry::cuda {
namespace {

constexpr int kMostLinks = 18;
constexpr int kPcieGbPerS = 50;

// Empty where NVML cannot say, as in a container that was given only the compute libraries.
std::optional<int> active_links(const std::string& bus_id) {
  static void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  // Each of these functions returns 0 on success.
  const auto call = [](const char* name, auto... arguments) {
    void* function = nvml != nullptr ? ::dlsym(nvml, name) : nullptr;
    return function != nullptr &&
           reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...) == 0;
  };
  static const bool started = call("nvmlInit_v2");
  void* gpu = nullptr;
  if (!started || !call("nvmlDeviceGetHandleByPciBusId_v2", bus_id.c_str(), &gpu)) return {};
  int links = 0;
  for (unsigned link = 0; link < kMostLinks; ++link) {
    int active = 0;
    if (call("nvmlDeviceGetNvLinkState", gpu, link, &active) && active != 0) ++links;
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
