// The three kinds of CUDA segment: reserved for peers or a NIC, private to the GPU, and pinned on
// the host.
#include "cuda/memory.h"

#include <fcntl.h>

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "core/device.h"
#include "core/error.h"

namespace ferry::cuda {
namespace {

constexpr CUmemAllocationHandleType kDescriptorHandle = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

constexpr int64_t kPageBytes = kDeviceKinds[FERRY_DEVICE_CUDA].page_bytes;

using Range = Segment::Range;

CUmemLocation host_location() {
  constexpr int kHostNuma = 3;  // CU_MEM_LOCATION_TYPE_HOST_NUMA, which CUDA 12.2 added.
  return {static_cast<CUmemLocationType>(kHostNuma), 0};
}

// In host memory, rows and signals cross a real bus even between ranks that share one GPU. That
// tests the fences, which a GPU's own memory does not.
CUmemLocation shared_location(const Gpu& gpu) {
  const std::string wanted = env_var("FERRY_CUDA_MEMORY");
  if (wanted.empty() || wanted == "gpu") return {CU_MEM_LOCATION_TYPE_DEVICE, gpu.index};
  require(wanted == "host", "FERRY_CUDA_MEMORY is '", wanted, "', but must be gpu or host");
  log_warning_once("host_memory",
                   "windows and heaps are in host memory, which is slow and only for testing. "
                   "Unset FERRY_CUDA_MEMORY for the GPU's");
  return host_location();
}

CUmemAllocationProp properties_at(CUmemLocation location) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = kDescriptorHandle;
  properties.location = location;
  return properties;
}

CUmemAllocationProp properties_for(const Gpu& gpu, Reach reach) {
  if (reach == Reach::kPeers) return properties_at(shared_location(gpu));
  CUmemAllocationProp properties = properties_at({CU_MEM_LOCATION_TYPE_DEVICE, gpu.index});
  CUdevice device = 0;
  int capable = 0;
  check(driver().device_get(&device, gpu.index), "find the GPU");
  check(driver().device_attribute(
            &capable, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device),
        "inspect the GPU");
  properties.allocFlags.gpuDirectRDMACapable = capable != 0 ? 1 : 0;
  return properties;
}

// Physical memory. It lives until every process has dropped its handle, its mappings and its
// descriptors, so a peer's exit faults nobody.
class Allocation {
 public:
  Allocation(const CUmemAllocationProp& properties, int64_t bytes, const char* where) {
    size_t page = 0;
    const std::string doing = text("allocate ", bytes, " bytes ", where);
    check(driver().granularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
          doing.c_str());
    if (bytes % page != 0)
      blame_environment("this GPU's pages of ", page, " bytes are unsupported");
    check(driver().create(&handle_, bytes, &properties, 0), doing.c_str());
  }
  explicit Allocation(const Descriptor& descriptor) {
    void* fd = reinterpret_cast<void*>(intptr_t{descriptor.get()});  // NOLINT(*-int-to-ptr)
    const CUresult status = driver().import_handle(&handle_, fd, kDescriptorHandle);
    check(status, "import a peer's GPU memory",
          status == CUDA_ERROR_INVALID_DEVICE
              ? text("The peer's GPU is hidden from this process. ", kShowEveryGpu)
              : "");
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { driver().release(handle_); }

  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }

 private:
  CUmemGenericAllocationHandle handle_ = 0;
};

// A run of addresses, and the allocations that are mapped into it.
class Addresses {
 public:
  Addresses(const Gpu& gpu, int64_t bytes) : gpu_(gpu), bytes_(bytes) {
    check(driver().reserve(&base_, bytes, 0, 0, 0), "reserve GPU addresses");
  }
  Addresses(const Addresses&) = delete;
  Addresses& operator=(const Addresses&) = delete;
  ~Addresses() {
    unmap({0, bytes_});
    driver().unreserve(base_, bytes_);
  }

  [[nodiscard]] std::byte* data() const {
    return reinterpret_cast<std::byte*>(base_);  // NOLINT(*-int-to-ptr)
  }
  [[nodiscard]] const Allocation& at(int64_t offset) const { return *mapped_.at(offset).memory; }
  [[nodiscard]] bool maps(int64_t offset) const { return mapped_.contains(offset); }

  // Fills `range` with copies of an allocation of `each` bytes, in place of what was there. If that
  // fails, the old mappings come back, since they may hold the only copy of the heap's tensors.
  void map(Range range, const std::shared_ptr<Allocation>& memory, int64_t each) {
    const std::map before(mapped_.lower_bound(range.offset), mapped_.lower_bound(range.end()));
    unmap(range);
    try {
      fill(range, memory, each);
    } catch (const Error&) {
      unmap(range);
      for (const auto& [offset, old] : before) fill({offset, old.bytes}, old.memory, old.bytes);
      throw;
    }
  }

  // Undoes every mapping that begins in `range`.
  void unmap(Range range) {
    const auto end = mapped_.lower_bound(range.end());
    for (auto it = mapped_.lower_bound(range.offset); it != end; it = mapped_.erase(it))
      driver().unmap(base_ + it->first, it->second.bytes);
  }

 private:
  struct Mapping {
    int64_t bytes;
    std::shared_ptr<Allocation> memory;
  };

  void fill(Range range, const std::shared_ptr<Allocation>& memory, int64_t each) {
    for (int64_t offset = range.offset; offset < range.end(); offset += each) {
      check(driver().map(base_ + offset, each, 0, memory->handle(), 0), "map GPU memory");
      mapped_[offset] = {each, memory};
    }
    grant_access(gpu_, data() + range.offset, range.bytes);
  }

  Gpu gpu_;
  int64_t bytes_;
  CUdeviceptr base_ = 0;
  std::map<int64_t, Mapping> mapped_;  // By offset.
};

class GpuSegment final : public Segment {
 public:
  GpuSegment(const Gpu& gpu, int64_t bytes, Reach reach)
      : gpu_(gpu), reach_(reach), addresses_(std::make_unique<Addresses>(gpu, bytes)) {
    data_ = addresses_->data();
    bytes_ = bytes;
  }
  ~GpuSegment() override {
    const RelaxedCaptureGuard guard(gpu_);
    cudaDeviceSynchronize();  // Unmapping need not wait for the kernels that still use it.
    addresses_.reset();
  }

  void commit(Range range, Ranges kept) override {
    if (range.bytes == 0) return;
    const Access access(*this);
    const auto memory = allocate(range.bytes);
    copy_into(memory, range, kept);
    addresses_->map(range, memory, range.bytes);
  }

  // No descriptor is kept, since a forked child would inherit it, and keep the memory alive.
  [[nodiscard]] Descriptor share(Range range) const override {
    const Access access(*this);
    int fd = -1;
    check(driver().export_handle(&fd, addresses_->at(range.offset).handle(), kDescriptorHandle, 0),
          "share GPU memory");
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    return Descriptor(fd);
  }

  void attach(Range range, const Descriptor& descriptor) override {
    const Access access(*this);
    addresses_->map(range, std::make_shared<Allocation>(descriptor), range.bytes);
  }

  // Nothing is unmapped until the host has a copy of all that is kept.
  void release(Range range, Ranges kept) override {
    const Access access(*this);
    std::vector<std::shared_ptr<Allocation>> copies;
    for (const Range& part : kept) {
      copies.push_back(std::make_shared<Allocation>(properties_at(host_location()), part.bytes,
                                                    "on the host for the heap's tensors"));
      copy_into(copies.back(), part, {&part, 1});
    }
    addresses_->unmap(range);
    for (size_t i = 0; i < kept.size(); ++i) addresses_->map(kept[i], copies[i], kept[i].bytes);
  }

  void stub(Range range) override {
    const Access access(*this);
    if (range.bytes == 0 || addresses_->maps(range.offset)) return;
    addresses_->map(range, allocate(kPageBytes), kPageBytes);
  }

 private:
  // Ranks that are threads of one process share their segments.
  struct Access {
    explicit Access(const GpuSegment& segment) : lock(segment.mutex_), guard(segment.gpu_) {}
    std::scoped_lock<std::mutex> lock;
    RelaxedCaptureGuard guard;
  };

  [[nodiscard]] std::shared_ptr<Allocation> allocate(int64_t bytes) const {
    return std::make_shared<Allocation>(properties_for(gpu_, reach_), bytes,
                                        reach_ == Reach::kNic
                                            ? "on the GPU for the link"
                                            : "on the GPU for heap_bytes or window_bytes");
  }

  // Copies `parts` of the segment into `memory`, which is to be mapped at `range`.
  void copy_into(const std::shared_ptr<Allocation>& memory, Range range, Ranges parts) const {
    if (parts.empty()) return;
    Addresses aside(gpu_, range.bytes);
    aside.map({0, range.bytes}, memory, range.bytes);
    for (const Range& part : parts) {
      check(cudaMemcpyAsync(aside.data() + (part.offset - range.offset), data_ + part.offset,
                            part.bytes, cudaMemcpyDefault, cudaStreamPerThread),
            "move the heap's tensors");
      check(cudaStreamSynchronize(cudaStreamPerThread), "move the heap's tensors");
    }
  }

  Gpu gpu_;
  Reach reach_;
  mutable std::mutex mutex_;
  std::unique_ptr<Addresses> addresses_;
};

class PrivateSegment final : public Segment {
 public:
  PrivateSegment(const Gpu& gpu, int64_t bytes) : gpu_(gpu) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes), text("allocate ", bytes, " bytes on the GPU").c_str());
    data_ = static_cast<std::byte*>(memory);
    bytes_ = bytes;
  }
  ~PrivateSegment() override {
    const RelaxedCaptureGuard guard(gpu_);
    cudaFree(data_);
  }

 private:
  Gpu gpu_;
};

class PinnedSegment final : public Segment {
 public:
  PinnedSegment(const Gpu& gpu, int64_t bytes) : gpu_(gpu) {
    const RelaxedCaptureGuard guard(gpu_);
    void* memory = nullptr;
    check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), "allocate pinned host memory");
    data_ = static_cast<std::byte*>(std::memset(memory, 0, bytes));
    bytes_ = bytes;
  }
  ~PinnedSegment() override {
    const RelaxedCaptureGuard guard(gpu_);
    cudaFreeHost(data_);
  }

 private:
  Gpu gpu_;
};

}  // namespace

std::shared_ptr<Segment> reserve_segment(const Gpu& gpu, int64_t bytes, Reach reach) {
  const RelaxedCaptureGuard guard(gpu);
  return std::make_shared<GpuSegment>(gpu, bytes, reach);
}

void grant_access(const Gpu& gpu, const std::byte* data, int64_t bytes) {
  const RelaxedCaptureGuard guard(gpu);
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = gpu.index;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  const CUresult status =
      driver().set_access(reinterpret_cast<CUdeviceptr>(data), bytes, &access, 1);
  check(status, "get access to GPU memory",
        status == CUDA_ERROR_OUT_OF_MEMORY
            ? ""
            : "GPUs need peer access, so keep a group to those that nvidia-smi topo -p2p w shows "
              "as OK");
}

std::shared_ptr<Segment> allocate_private_segment(const Gpu& gpu, int64_t bytes) {
  const RelaxedCaptureGuard guard(gpu);
  return std::make_shared<PrivateSegment>(gpu, bytes);
}

std::shared_ptr<Segment> allocate_pinned_segment(const Gpu& gpu, int64_t bytes) {
  return std::make_shared<PinnedSegment>(gpu, bytes);
}

}  // namespace ferry::cuda
