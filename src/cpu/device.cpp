// Chooses the CPU's instruction set, counts the cores that a rank may use, and serves host memory.
#include "cpu/device.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <vector>

#include "core/error.h"
#include "cpu/wait_queue.h"

namespace ferry::cpu {
namespace {

// A few cores fill a socket's memory bandwidth.
constexpr int kDefaultThreads = 8;

struct CompletedEvent final : Event {
  void record(ferry_stream /*stream*/) override {}
  bool record_all_streams() override { return true; }
  bool query() override { return true; }
  void wait(ferry_stream /*stream*/) override {}
};

const RowKernels* choose_kernels() {
  std::vector<const RowKernels*> usable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) usable.push_back(&kAvx512);
  if (__builtin_cpu_supports("avx2")) usable.push_back(&kAvx2);
#endif
  usable.push_back(&kPortable);
  const std::string wanted = env_var("FERRY_CPU_ISA");
  for (const RowKernels* kernels : usable) {
    if (wanted.empty() || wanted == kernels->name) return kernels;
  }
  require(wanted == "avx512" || wanted == "avx2", "FERRY_CPU_ISA is '", wanted,
          "', but must be avx512, avx2 or portable");
  blame_environment("FERRY_CPU_ISA is ", wanted, ", which this processor lacks; unset it");
}

// A container may see every core of its host and still be granted only a few.
int cores_in_quota(int visible) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  if (quota <= 0 || period <= 0) return visible;
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, visible));
}

}  // namespace

HostDevice::HostDevice() : kernels_(choose_kernels()) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) {
    traits_.processors = cores_in_quota(CPU_COUNT(&cores));
  }
  traits_.default_channels = {kDefaultThreads, kDefaultThreads};
  traits_.identity = hash_bytes(&cores, sizeof cores);
  traits_.copy_engine = kernels_->name;
  traits_.new_tensors_page_fault = true;
  traits_.uses_host_clock = true;
  traits_.kernels_wake_proxy = true;
}

void HostDevice::wake_ctas(std::byte* wait_queue) {
  reinterpret_cast<WaitQueue*>(wait_queue)->wake_all();
}

void HostDevice::zero(void* device, size_t bytes) { std::memset(device, 0, bytes); }

void HostDevice::write(void* device, const void* host, size_t bytes) {
  std::memcpy(device, host, bytes);
}

void HostDevice::read(void* host, const void* device, size_t bytes) {
  std::memcpy(host, device, bytes);
}

std::unique_ptr<Event> HostDevice::make_event() { return std::make_unique<CompletedEvent>(); }

}  // namespace ferry::cpu
