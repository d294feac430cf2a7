// The mock's driver: contexts, and memory that processes share by descriptor.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "mock.h"

namespace ferry::mock {
namespace {

// An allocation is a file whose first page holds its location. Its handle is its descriptor.
constexpr off_t kHeaderBytes = 64 << 10;

thread_local std::vector<CUcontext> context_stack;

struct Mapping {
  size_t bytes;
  int location;
};

std::map<CUdeviceptr, Mapping>& mappings() {
  static std::map<CUdeviceptr, Mapping> by_address;
  return by_address;
}

int location_of(int fd) {
  int location = 0;
  return ::pread(fd, &location, sizeof location, 0) == sizeof location ? location : INT32_MAX;
}

CUresult unless(bool failed) { return failed ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

}  // namespace

Machine& machine() {
  static Machine only;
  return only;
}

void need_context() {
  if (context_stack.empty()) cuDevicePrimaryCtxRetain(&context_stack.emplace_back(), 0);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's are NVIDIA's.
extern "C" {

CUresult cuGetErrorString(CUresult error, const char** words) {
  *words = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < std::ssize(machine().visible) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  int& gpu = machine().visible.at(device);
  machine().contexts.insert(gpu);
  *context = reinterpret_cast<CUcontext>(&gpu);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_stack.empty() ? nullptr : context_stack.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = context_stack.at(context_stack.size() - 1);
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *bytes = 2 << 20;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  const auto [type, id] = properties->location;
  const int location = type == CU_MEM_LOCATION_TYPE_DEVICE ? machine().visible.at(id) : kHost;
  if (machine().refuses && machine().refuses(location, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  machine().allocated.push_back(location);
  const int fd = ::memfd_create(location == kHost ? "mock-host" : "mock-gpu", MFD_CLOEXEC);
  *handle = fd;
  return unless(::ftruncate(fd, kHeaderBytes + bytes) != 0 ||
                ::pwrite(fd, &location, sizeof location, 0) != sizeof location);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return unless(::close(handle) != 0); }

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  *static_cast<int*>(fd) = ::dup(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType) {
  const int fd = reinterpret_cast<intptr_t>(shared);
  const int location = location_of(fd);
  if (location != kHost && std::ranges::count(machine().visible, location) == 0)
    return CUDA_ERROR_INVALID_DEVICE;
  *handle = ::dup(fd);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  void* reserved = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(reserved);
  return unless(reserved == MAP_FAILED);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return unless(::munmap(reinterpret_cast<void*>(address), bytes) != 0);
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const auto next = mappings().lower_bound(address);
  const bool overlaps = (next != mappings().end() && next->first < address + bytes) ||
                        (next != mappings().begin() &&
                         std::prev(next)->first + std::prev(next)->second.bytes > address);
  if (overlaps || ::lseek(handle, 0, SEEK_END) != static_cast<off_t>(kHeaderBytes + bytes))
    return CUDA_ERROR_INVALID_VALUE;
  mappings()[address] = {bytes, location_of(handle)};
  return unless(::mmap(reinterpret_cast<void*>(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED,
                       handle, kHeaderBytes) == MAP_FAILED);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  if (mappings().at(address).bytes != bytes) std::abort();
  mappings().erase(address);
  return unless(::mmap(reinterpret_cast<void*>(address), bytes, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t) {
  const int location = mappings().at(address).location;
  const int gpu = machine().visible.at(access->location.id);
  if (location != kHost && location / machine().island != gpu / machine().island)
    return CUDA_ERROR_INVALID_DEVICE;
  if (location != kHost && reinterpret_cast<void*>(address) == machine().unreachable)
    return CUDA_ERROR_OUT_OF_MEMORY;
  return unless(::mprotect(reinterpret_cast<void*>(address), bytes, PROT_READ | PROT_WRITE) != 0);
}

CUresult cuStreamWaitValue32(CUstream, CUdeviceptr, cuuint32_t, unsigned) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace ferry::mock
