#include "core/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

namespace ferry {
namespace {

class HostSegment final : public Segment {
 public:
  HostSegment(int fd, int64_t bytes, Descriptor kept) {
    void* address =
        ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    check_system(address == MAP_FAILED ? -1 : 0, text("map ", bytes, " bytes of shared memory"));
    ::madvise(address, bytes, MADV_HUGEPAGE);  // A hint that many kernels refuse.
    data_ = static_cast<std::byte*>(address);
    bytes_ = bytes;
    descriptor_ = std::move(kept);
  }
  ~HostSegment() override { ::munmap(data_, bytes_); }
};

}  // namespace

std::shared_ptr<Segment> allocate_host_segment(int64_t bytes) {
  Descriptor file(::memfd_create("ferry", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int fd = file.get();
  check_system(fd, "create shared memory");
  check_system(::ftruncate(fd, bytes), text("reserve ", bytes, " bytes of shared memory"));
  // Sealed, so that no peer can turn another's accesses into SIGBUS.
  check_system(::fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "seal shared memory");
  return std::make_shared<HostSegment>(fd, bytes, std::move(file));
}

std::shared_ptr<Segment> map_host_segment(const Descriptor& descriptor, int64_t bytes) {
  struct stat status{};
  check_system(::fstat(descriptor.get(), &status), "inspect a peer's shared memory");
  if (status.st_size != bytes) {
    throw Error(FERRY_ERROR_CORRUPTION,
                text("a peer announced ", bytes, " bytes of memory but shared ", status.st_size));
  }
  return std::make_shared<HostSegment>(descriptor.get(), bytes, Descriptor());
}

}  // namespace ferry
