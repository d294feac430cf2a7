// Host segments: sealed memfd files, mapped into each process that has the descriptor.
#include "core/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "core/error.h"
#include "core/limits.h"

namespace ferry {
namespace {

Descriptor create_file(int64_t bytes) {
  Descriptor file(::memfd_create("ferry", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int fd = file.get();
  check_system(fd, "create shared memory");
  check_system(::ftruncate(fd, bytes), text("reserve ", bytes, " bytes of shared memory"));
  // Sealed, so that no peer can turn another's accesses into SIGBUS.
  check_system(::fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "seal shared memory");
  return file;
}

[[noreturn]] void not_reserved() { throw std::logic_error("this segment's memory is fixed"); }

class HostSegment final : public Segment {
 public:
  explicit HostSegment(int64_t bytes) {
    void* address = ::mmap(nullptr, bytes, PROT_NONE, kPrivate, -1, 0);
    check_system(address == MAP_FAILED ? -1 : 0, text("map ", bytes, " bytes of shared memory"));
    data_ = static_cast<std::byte*>(address);
    bytes_ = bytes;
  }
  ~HostSegment() override { ::munmap(data_, bytes_); }

  // One file backs the whole segment, so what was kept is still in it.
  void commit(Range range, Ranges /*kept*/) override {
    if (file_.get() < 0) file_ = create_file(bytes_);
    map(range, PROT_READ | PROT_WRITE, file_.get());
  }

  [[nodiscard]] Descriptor share(Range /*range*/) const override {
    Descriptor copy(::fcntl(file_.get(), F_DUPFD_CLOEXEC, 0));
    check_system(copy.get(), "share memory");
    return copy;
  }

  void attach(Range range, const Descriptor& descriptor) override {
    struct stat status{};
    check_system(::fstat(descriptor.get(), &status), "inspect a peer's shared memory");
    if (status.st_size != bytes_) {
      throw Error(FERRY_ERROR_CORRUPTION, text("a peer announced ", bytes_,
                                               " bytes of memory but shared ", status.st_size));
    }
    map(range, PROT_READ | PROT_WRITE, descriptor.get());
  }

  void release(Range range, Ranges kept) override {
    int64_t from = range.offset;
    const auto release_up_to = [&](int64_t end) {
      if (end == from) return;
      map({from, end - from}, PROT_NONE, -1);
      if (file_.get() < 0) return;
      check_system(
          ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, end - from),
          "free shared memory");
    };
    for (const Range& part : kept) {
      release_up_to(part.offset);
      from = part.end();
    }
    release_up_to(range.end());
  }

  void stub(Range range) override { map(range, PROT_READ | PROT_WRITE, -1); }

  void discard(Range range) override {
    const int64_t page = ::getpagesize();
    const int64_t first = round_up(range.offset, page);
    const int64_t end = (range.offset + range.bytes) / page * page;
    if (first < end) ::madvise(data_ + first, end - first, MADV_REMOVE);
  }

  // The parent makes the copy, since it may change the memory as soon as the fork returns.
  void copy_for_child(Ranges ranges) override {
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
          data = ::lseek(file_.get(), at, SEEK_DATA);
          if (data < 0) {
            if (errno != ENXIO) drop_copy();  // ENXIO says that the rest is a hole.
            return;
          }
          hole = ::lseek(file_.get(), data, SEEK_HOLE);
        }
        at = std::max(at, data);
        if (at < end) std::memcpy(&copy_[at], data_ + at, std::min(hole, end) - at);
      }
    }
  }

  void after_fork(bool in_child) override {
    if (!in_child) return drop_copy();
    file_ = Descriptor();
    std::ignore = ::mmap(data_, bytes_, PROT_NONE, kPrivate | MAP_FIXED, -1, 0);
    if (copy_.empty()) return;
    ::mremap(copy_.data(), copy_.size(), copy_.size(), MREMAP_MAYMOVE | MREMAP_FIXED, data_);
  }

 private:
  // Replaces whatever is behind `range` with that part of `file`, or with no file if that is -1.
  void map(Range range, int access, int file) {
    if (range.bytes == 0) return;
    const int kind = file < 0 ? kPrivate : MAP_SHARED | MAP_NORESERVE;
    void* address = ::mmap(data_ + range.offset, range.bytes, access, kind | MAP_FIXED, file,
                           file < 0 ? 0 : range.offset);
    check_system(address == MAP_FAILED ? -1 : 0,
                 text("map ", range.bytes, " bytes of shared memory"));
    if (file >= 0) ::madvise(address, range.bytes, MADV_HUGEPAGE);  // Many kernels refuse the hint.
  }

  void drop_copy() {
    if (!copy_.empty()) ::munmap(copy_.data(), copy_.size());
    copy_ = {};
  }

  static constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  Descriptor file_;            // Only the owner has it.
  std::span<std::byte> copy_;  // The child's copy, which exists only during a fork.
};

}  // namespace

void Segment::commit(Range /*range*/, Ranges /*kept*/) { not_reserved(); }
Descriptor Segment::share(Range /*range*/) const { not_reserved(); }
void Segment::attach(Range /*range*/, const Descriptor& /*descriptor*/) { not_reserved(); }
void Segment::release(Range /*range*/, Ranges /*kept*/) { not_reserved(); }
void Segment::stub(Range /*range*/) { not_reserved(); }

std::shared_ptr<Segment> reserve_host_segment(int64_t bytes) {
  return std::make_shared<HostSegment>(bytes);
}

std::shared_ptr<Segment> allocate_host_segment(int64_t bytes) {
  std::shared_ptr<Segment> segment = reserve_host_segment(bytes);
  segment->commit(segment->whole(), {});
  return segment;
}

std::shared_ptr<Segment> map_host_segment(const Descriptor& descriptor, int64_t bytes) {
  std::shared_ptr<Segment> segment = reserve_host_segment(bytes);
  segment->attach(segment->whole(), descriptor);
  return segment;
}

}  // namespace ferry
