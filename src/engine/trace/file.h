// One rank's trace, on disk. docs/tracing.md has the format.
//
// On a local disk it is mapped, so a record costs no system call. Each block is written before it
// is used, so a full disk shows as an error. Elsewhere records are written in batches: there,
// another host's deleting a mapped file would be SIGBUS in the job.
#pragma once

#include <filesystem>
#include <string>

#include "core/system.h"

namespace ferry {

inline constexpr int kTraceVersion = 1;

// A record is its kind, and then unsigned integers of seven bits to a byte.
class TraceRecord {
 public:
  enum Kind : uint8_t { kBegin = 1, kEnd, kFault, kLink, kDoorbell, kLost, kClose, kSlowCalls };

  TraceRecord& start(Kind kind) {
    bytes_.clear();
    return *this << kind;
  }
  TraceRecord& operator<<(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<char>(value | 0x80));
    bytes_.push_back(static_cast<char>(value));
    return *this;
  }
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Once the file is full it keeps its first quarter, and writes over the oldest of the rest.
class TraceFile {
 public:
  static constexpr int64_t kBlockBytes = 1 << 16;

  // Makes the folder, and throws unless a file can be made in it.
  static void prepare(const std::filesystem::path& folder);

  // `description` is JSON. A failure, now or later, is logged once and ends the writing.
  TraceFile(std::filesystem::path path, const std::string& description, int64_t max_bytes);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile();

  // Whether a record outlives the process as soon as it is added. If not, it does after `flush`.
  [[nodiscard]] bool mapped() const { return map_ != nullptr; }
  void add(const TraceRecord& record);
  void flush();

 private:
  void open_block(int64_t number);
  void write(int64_t offset, std::string_view bytes);
  void give_up(int error);

  std::filesystem::path path_;
  Descriptor file_;
  char* map_ = nullptr;
  int64_t start_ = 0;  // The offset of the first block.
  int64_t blocks_ = 0;
  int64_t block_ = 0;    // The current block's number among all that were ever begun.
  int64_t offset_ = 0;   // The offset of the next record.
  int64_t limit_ = 0;    // The offset of the current block's end.
  std::string pending_;  // Records that await `flush`. They end at `offset_`.
};

}  // namespace ferry
