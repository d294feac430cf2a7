// Host segments: sealed memfd files, mapped into each process that has the descriptor.
#include "core/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/error.h"
#include "core/limits.h"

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

  void discard(Range range) override {
    const int64_t page = ::getpagesize();
    const int64_t first = round_up(range.offset, page);
    const int64_t end = (range.offset + range.bytes) / page * page;
    if (first < end) ::madvise(data_ + first, end - first, MADV_REMOVE);
  }

  // The parent makes the copy, since it may change the memory as soon as the fork returns.
  void copy_for_child(std::span<const Range> ranges) override {
    if (ranges.empty()) return;
    const int64_t bytes = round_up(ranges.back().offset + ranges.back().bytes, ::getpagesize());
    void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kPrivate, -1, 0);
    if (address == MAP_FAILED) return;  // With no copy, the child's first access faults.
    copy_ = {static_cast<std::byte*>(address), static_cast<size_t>(bytes)};
    // Pages that were never touched are holes in the file, and stay uncommitted on both sides.
    int64_t data = 0;
    int64_t hole = 0;
    for (const Range& range : ranges) {
      for (int64_t at = range.offset, end = at + range.bytes; at < end; at = hole) {
        if (at >= hole) {
          data = ::lseek(descriptor(), at, SEEK_DATA);
          if (data < 0) {
            if (errno != ENXIO) drop_copy();  // ENXIO says that the rest is a hole.
            return;
          }
          hole = ::lseek(descriptor(), data, SEEK_HOLE);
        }
        at = std::max(at, data);
        if (at < end) std::memcpy(&copy_[at], data_ + at, std::min(hole, end) - at);
      }
    }
  }

  void after_fork(bool in_child) override {
    if (!in_child) return drop_copy();
    descriptor_ = Descriptor();
    std::ignore = ::mmap(data_, bytes_, PROT_NONE, kPrivate | MAP_FIXED, -1, 0);
    if (copy_.empty()) return;
    ::mremap(copy_.data(), copy_.size(), copy_.size(), MREMAP_MAYMOVE | MREMAP_FIXED, data_);
  }

 private:
  void drop_copy() {
    if (!copy_.empty()) ::munmap(copy_.data(), copy_.size());
    copy_ = {};
  }

  static constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  std::span<std::byte> copy_;  // The child's copy, which exists only during a fork.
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
