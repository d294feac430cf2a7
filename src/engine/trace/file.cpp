// Frames records with a length and a checksum, and packs them into the file's blocks.
#include "engine/trace/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "core/error.h"

namespace ferry {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kFewestBlocks = 4;
constexpr int kLengthBytes = 2;
constexpr int kFrameBytes = kLengthBytes + 4;  // The length and the checksum.
// This marker stands in place of a length, and says that there is a later block. So a reader
// notices a file that was cut between blocks.
constexpr std::string_view kGoesOn = "\xff\xff";

constexpr std::array<uint32_t, 256> kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t value = byte;
    for (int bit = 0; bit < 8; ++bit) value = (value >> 1) ^ ((value & 1) != 0 ? 0xedb88320 : 0);
    table[byte] = value;
  }
  return table;
}();

// The same CRC-32 as zlib's.
uint32_t crc32(const std::string& bytes, uint32_t seed) {
  uint32_t crc = ~seed;
  for (const char byte : bytes)
    crc = kCrcTable[(crc ^ static_cast<uint8_t>(byte)) & 0xff] ^ (crc >> 8);
  return ~crc;
}

bool on_local_disk(const Descriptor& file) {
  struct statfs about{};
  if (::fstatfs(file.get(), &about) != 0) return false;
  return about.f_type == EXT4_SUPER_MAGIC || about.f_type == XFS_SUPER_MAGIC ||
         about.f_type == TMPFS_MAGIC || about.f_type == OVERLAYFS_SUPER_MAGIC;
}

}  // namespace

void TraceFile::prepare(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) {
    std::string trial = folder / ".ferry-XXXXXX";
    const Descriptor file(::mkostemp(trial.data(), O_CLOEXEC));
    if (file.get() >= 0) return static_cast<void>(::unlink(trial.c_str()));
    error.assign(errno, std::generic_category());
  }
  blame_environment("FERRY_TRACE is '", folder.string(),
                    "', but no trace can be written there: ", error.message(),
                    ". Name a folder that this user can write to, or unset it");
}

TraceFile::TraceFile(std::filesystem::path path, const std::string& description, int64_t max_bytes)
    : path_(std::move(path)),
      file_(::open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (file_.get() < 0) give_up(errno);
  const std::string head = text("ferry-trace ", kTraceVersion, "\n", description, "\n");
  start_ = std::ssize(head);
  blocks_ = std::max((max_bytes - start_) / kBlockBytes, kFewestBlocks);
  write(0, head);
  open_block(0);
  if (!on_local_disk(file_)) return;
  void* map = ::mmap(nullptr, start_ + blocks_ * kBlockBytes, PROT_READ | PROT_WRITE, MAP_SHARED,
                     file_.get(), 0);
  if (map != MAP_FAILED) map_ = static_cast<char*>(map);
}

TraceFile::~TraceFile() {
  flush();
  if (mapped()) ::munmap(map_, start_ + blocks_ * kBlockBytes);
  if (block_ < blocks_) std::ignore = ::ftruncate(file_.get(), offset_ + kLengthBytes);
}

// The checksum starts from the block's number, and so covers that too.
void TraceFile::add(const TraceRecord& record) {
  const std::string& bytes = record.bytes();
  if (offset_ + kFrameBytes + std::ssize(bytes) + kLengthBytes > limit_) {
    flush();
    write(offset_, kGoesOn);
    open_block(block_ + 1);
  }
  if (file_.get() < 0) return;
  const auto length = static_cast<uint16_t>(bytes.size());
  const uint32_t checksum = crc32(bytes, static_cast<uint32_t>(block_));
  if (!mapped()) pending_.resize(pending_.size() + kFrameBytes + length);
  char* to = mapped() ? map_ + offset_ : &*(pending_.end() - kFrameBytes - length);
  std::memcpy(to + kLengthBytes, &checksum, sizeof checksum);
  bytes.copy(to + kFrameBytes, length);
  // Until the length is there, the block ends here, so a kill leaves no half of a record. The fence
  // only stops the compiler from reordering: it has no acquire, since the reader is another
  // program.
  std::atomic_signal_fence(std::memory_order_release);
  std::memcpy(to, &length, sizeof length);
  offset_ += kFrameBytes + length;
}

void TraceFile::flush() {
  write(offset_ - std::ssize(pending_), pending_);
  pending_.clear();
}

void TraceFile::open_block(int64_t number) {
  const int64_t kept = blocks_ / 4;
  const int64_t position = number < kept ? number : kept + (number - kept) % (blocks_ - kept);
  const int64_t first = start_ + position * kBlockBytes;
  std::string empty(kBlockBytes, '\0');
  std::memcpy(empty.data(), &number, sizeof number);
  write(first, empty);
  block_ = number;
  offset_ = first + int64_t{sizeof number};
  limit_ = first + kBlockBytes;
}

void TraceFile::write(int64_t offset, std::string_view bytes) {
  for (size_t done = 0; done < bytes.size() && file_.get() >= 0;) {
    const ssize_t written =
        ::pwrite(file_.get(), bytes.data() + done, bytes.size() - done, offset + done);
    if (written > 0) {
      done += written;
    } else if (written == 0 || errno != EINTR) {
      give_up(written == 0 ? ENOSPC : errno);
    }
  }
}

void TraceFile::give_up(int error) {
  log_warning(text("cannot write the trace ", path_.string(), ": ",
                   std::generic_category().message(error), ". The job goes on without it"));
  file_ = Descriptor();
}

}  // namespace ferry
