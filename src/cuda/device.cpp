// Implements Device and Event on the CUDA runtime, and derives the traits from the GPU's
// properties.
#include "cuda/device.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/limits.h"
#include "cuda/architectures.h"
#include "cuda/memory.h"
#include "cuda/nvlink.h"

namespace ferry::cuda {
namespace {

cudaStream_t as_cuda(ferry_stream stream) { return static_cast<cudaStream_t>(stream); }

// The rates are gigabytes a second of the link for each SM. `slowest` is about what a layout's
// combine from ordinary memory gets in benchmarks/nvlink.py, and it is given SMs up to `few`. Past
// that the SMs grow with `ceiling`, which gives an H100 just `few`, though most calls then fall
// short of its link. Even a slow link gets some, for the rows that stay local.
DefaultChannels default_sms(int link_gb_per_s) {
  const auto sms = [&](int slowest, int ceiling, int fewest, int few) {
    const int wanted = std::max(std::clamp(ceil_div(link_gb_per_s, slowest), fewest, few),
                                ceil_div(link_gb_per_s, ceiling));
    return static_cast<int>(round_up(wanted, 2));
  };
  return {sms(14, 27, 8, 14), sms(7, 16, 12, 24)};
}

bool choose_tma(int major) {
  const std::string wanted = env_var("FERRY_CUDA_COPY");
  require(wanted.empty() || wanted == "tma" || wanted == "vector", "FERRY_CUDA_COPY is '", wanted,
          "', but must be tma or vector");
  if (wanted == "tma" && major < 9) {
    blame_environment("FERRY_CUDA_COPY is tma, which needs compute capability 9.0; unset it");
  }
  return major >= 9 && wanted != "vector";
}

std::string cuda_release(int version) { return text(version / 1000, ".", version % 1000 / 10); }

std::string no_binary_for(int architecture) {
  return text("build of Ferry (architectures ", built_architectures(), ") has no binary for sm_",
              architecture);
}

std::string how_to_build_for(int architecture) {
  return text("Rebuild Ferry with the CMake option FERRY_CUDA_ARCHITECTURES=", architecture,
              " and an nvcc that knows it");
}

// Empty unless the lack of a binary explains why a kernel did not load.
std::string advice_without_binary(cudaError_t status, int architecture) {
  if (status == cudaErrorUnsupportedPtxVersion) {
    int version = 0;
    cudaDriverGetVersion(&version);
    return text("This ", no_binary_for(architecture), ", and a driver for CUDA ",
                cuda_release(version), " cannot compile PTX from CUDA ",
                cuda_release(CUDART_VERSION), ". ", how_to_build_for(architecture),
                ", or upgrade the driver");
  }
  const bool no_ptx = status == cudaErrorNoKernelImageForDevice ||
                      status == cudaErrorJitCompilerNotFound ||
                      status == cudaErrorJitCompilationDisabled;
  return no_ptx ? text("This ", no_binary_for(architecture), ". ", how_to_build_for(architecture))
                : "";
}

// The GPU's PCI address in lower case, as sysfs spells it.
std::string bus_id_of(const Gpu& gpu) {
  std::array<char, 32> id{};
  check(cudaDeviceGetPCIBusId(id.data(), id.size(), gpu.index), "find the GPU on its bus");
  for (char& c : id) c = c >= 'A' && c <= 'F' ? static_cast<char>(c - 'A' + 'a') : c;
  return id.data();
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(const Gpu& gpu) : gpu_(gpu) {
    const ContextGuard guard(gpu_);
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override {
    const ContextGuard guard(gpu_);
    cudaEventDestroy(event_);
  }

  void record(ferry_stream stream) override {
    const ContextGuard guard(gpu_);
    check(cudaEventRecord(event_, as_cuda(stream)), "record an event");
  }
  bool record_all_streams() override {
    if (driver().record_context == nullptr) {
      log_warning_once("record_context",
                       "this driver cannot tell when every stream is done with a heap tensor, so "
                       "their memory is not reused, and large batches will take the slower, staged "
                       "path. Upgrade to driver 555 or later");
      return false;
    }
    const ContextGuard guard(gpu_);
    check(driver().record_context(gpu_.context, event_),
          "reuse heap memory while another stream is capturing a graph");
    return true;
  }
  bool query() override {
    const RelaxedCaptureGuard guard(gpu_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    check(status, "wait for the GPU");
    return true;
  }
  void wait(ferry_stream stream) override {
    const ContextGuard guard(gpu_);
    check(cudaStreamWaitEvent(as_cuda(stream), event_), "order two streams");
  }
  void wait_in_replays(ferry_stream stream) override {
    const ContextGuard guard(gpu_);
    check(cudaStreamWaitEvent(as_cuda(stream), event_, cudaEventWaitExternal), "order the graph");
  }

 private:
  Gpu gpu_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace

GpuDevice::GpuDevice(int index) : gpu_(Gpu::open(index)) {
  const RelaxedCaptureGuard guard(gpu_);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu_.index), "inspect the GPU");
  if (properties.major < 8) {
    blame_environment(properties.name, " has compute capability ", properties.major, ".",
                      properties.minor, ", but Ferry needs 8.0 or later");
  }
  architecture_ = 10 * properties.major + properties.minor;
  if (kernel_code(properties.major, properties.minor) == KernelCode::kPtx) {
    log_warning_once("ptx", text("this ", no_binary_for(architecture_),
                                 ", so the driver must compile the kernels unless it has cached "
                                 "them, which makes the start slow. ",
                                 how_to_build_for(architecture_)));
  }
  uses_tma_ = choose_tma(properties.major);
  int driver_version = 0;
  check(cudaDriverGetVersion(&driver_version), "inspect the driver");
  // A graph can hold a programmatic dependent launch from CUDA 12.3 on.
  supports_pdl_ = properties.major >= 9 && std::min(CUDART_VERSION, driver_version) >= 12030;
  has_clusters_ = properties.clusterLaunch != 0;
  shared_bytes_ = static_cast<int>(properties.sharedMemPerBlockOptin);
  const int link = link_gb_per_s(bus_id_of(gpu_), properties.major);
  const bool coherent = properties.pageableMemoryAccessUsesHostPageTables != 0;
  traits_ = {.index = gpu_.index,
             .processors = properties.multiProcessorCount,
             .link_gb_per_s = link,
             .default_channels = default_sms(link),
             .identity = hash_bytes(&properties.uuid, sizeof properties.uuid),
             .copy_engine = uses_tma_ ? "tma" : "vector",
             .bus_id = bus_id_of(gpu_),
             .nvlink_domain = nvlink_domain(bus_id_of(gpu_), coherent),
             .ctas_hold_processors = true,
             .has_own_memory = true};
  if (coherent) {
    // The host has a coherent link of its own to this GPU, as on Grace. An epoch that comes by it
    // can overtake rows that came by PCIe, whatever the driver reports, and a flush does nothing.
    traits_.sees_nic_writes = DeviceTraits::kNever;
  } else if (properties.gpuDirectRDMAWritesOrdering >= cudaGPUDirectRDMAWritesOrderingOwner) {
    traits_.sees_nic_writes = DeviceTraits::kAlways;
  } else if ((properties.gpuDirectRDMAFlushWritesOptions &
              cudaFlushGPUDirectRDMAWritesOptionHost) != 0) {
    traits_.sees_nic_writes = DeviceTraits::kAfterFlush;
  }
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
}

void GpuDevice::load_kernel(const void* kernel, int shared_bytes) const {
  const RelaxedCaptureGuard guard(gpu_);
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  std::string advice;
  if (kernel_code(architecture_ / 10, architecture_ % 10) != KernelCode::kBinary)
    advice = advice_without_binary(status, architecture_);
  check(status, "load Ferry's kernels on this GPU", advice);
}

void GpuDevice::restrict_to_sm80() {
  uses_tma_ = choose_tma(8);
  supports_pdl_ = has_clusters_ = false;
  traits_.copy_engine = "vector";
}

GpuDevice::~GpuDevice() {
  const RelaxedCaptureGuard guard(gpu_);
  cudaStreamDestroy(stream_);
}

std::shared_ptr<Segment> GpuDevice::reserve(int64_t bytes) {
  return reserve_segment(gpu_, bytes, Reach::kPeers);
}

std::shared_ptr<Segment> GpuDevice::reserve_for_link(int64_t bytes) {
  return reserve_segment(gpu_, bytes, Reach::kNic);
}

void GpuDevice::enable_access(const Segment& segment, Segment::Range range) {
  grant_access(gpu_, segment.data() + range.offset, range.bytes);
}

std::shared_ptr<Segment> GpuDevice::allocate_pinned(int64_t bytes) {
  return allocate_pinned_segment(gpu_, bytes);
}

std::shared_ptr<Segment> GpuDevice::allocate_private(int64_t bytes) {
  return allocate_private_segment(gpu_, bytes);
}

std::shared_ptr<void> GpuDevice::make_current() {
  return std::make_shared<RelaxedCaptureGuard>(gpu_);
}

// Only this GPU reads its inbox, so ordering at the owner's scope is enough.
void GpuDevice::flush_nic_writes() {
  if (traits_.sees_nic_writes == DeviceTraits::kAlways) return;
  check(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                           cudaFlushGPUDirectRDMAWritesToOwner),
        "make the NIC's writes visible to the GPU");
}

// Waits on the word's low half, which is enough for an odd value. Not every GPU can wait on 64
// bits.
void GpuDevice::wait_for_zero(ferry_stream stream, const uint64_t& word) {
  const ContextGuard guard(gpu_);
  check(driver().wait_value(as_cuda(stream), reinterpret_cast<CUdeviceptr>(&word), 0,
                            CU_STREAM_WAIT_VALUE_EQ),
        "make the stream wait for the network");
}

void GpuDevice::zero(void* device, size_t bytes) {
  const RelaxedCaptureGuard guard(gpu_);
  check(cudaMemsetAsync(device, 0, bytes, stream_), "zero GPU memory");
  check(cudaStreamSynchronize(stream_), "zero GPU memory");
}

void GpuDevice::copy(void* to, const void* from, size_t bytes) {
  const RelaxedCaptureGuard guard(gpu_);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy to or from the GPU");
  check(cudaStreamSynchronize(stream_), "copy to or from the GPU");
}

void GpuDevice::write(void* device, const void* host, size_t bytes) { copy(device, host, bytes); }

void GpuDevice::read(void* host, const void* device, size_t bytes) { copy(host, device, bytes); }

void GpuDevice::synchronize_all() {
  const RelaxedCaptureGuard guard(gpu_);
  check(cudaDeviceSynchronize(), "wait for the GPU");
}

std::unique_ptr<Event> GpuDevice::make_event() { return std::make_unique<CudaEvent>(gpu_); }

uint64_t GpuDevice::capture(ferry_stream stream) {
  const ContextGuard guard(gpu_);
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the runtime's type.
  const cudaError_t asked = cudaStreamGetCaptureInfo(as_cuda(stream), &status, &id);
  // The legacy stream may not be used while a blocking stream is capturing. Asking does no harm.
  if (asked == cudaErrorStreamCaptureImplicit) {
    std::ignore = cudaGetLastError();
    return UINT64_MAX;
  }
  check(asked, "inspect the stream");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

std::weak_ptr<void> GpuDevice::graph_lifetime(ferry_stream stream) {
  const ContextGuard guard(gpu_);
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(as_cuda(stream), &status, nullptr, &graph), "find the graph");

  // The graph, and each of its executable copies, keeps the user object alive.
  using Token = std::shared_ptr<int>;
  auto token = std::make_unique<Token>(std::make_shared<int>());
  const std::weak_ptr<void> lifetime = *token;
  cudaUserObject_t object = nullptr;
  const auto destroy = [](void* owned) {
    const std::unique_ptr<Token> ended(static_cast<Token*>(owned));
  };
  check(cudaUserObjectCreate(&object, token.get(), destroy, 1, cudaUserObjectNoDestructorSync),
        "tie memory to the graph");
  std::ignore = token.release();
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
        "tie memory to the graph");
  return lifetime;
}

}  // namespace ferry::cuda
