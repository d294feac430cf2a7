// Turns samples, faults and the link's figures into the records of a trace.
#pragma once

#include <optional>

#include "engine/bootstrap/node.h"
#include "engine/protocol/trace_counters.h"
#include "engine/trace/file.h"

namespace ferry {

// One thread at a time may use it. Its times are nanoseconds since it was made.
class TraceWriter {
 public:
  TraceWriter(const Node& node, const std::filesystem::path& folder, int64_t max_bytes,
              bool fingerprints, const SampleLayout& layout);

  // Writes the end of the previous sample's launch, and the beginning of this sample's.
  void sample(std::span<const uint64_t> words);
  // Records that some samples were overwritten before they were read.
  void lost();
  void fault(const Fault& fault, std::string_view message);
  // Records whatever the proxy has measured since the last call.
  void network();
  // Records the counts of calls that were off a fast path, if they have changed.
  void slow_calls();
  void close();
  TraceFile& file() { return file_; }

 private:
  struct Flow {
    uint64_t bytes;
    uint64_t busy_ns;
  };

  [[nodiscard]] uint64_t elapsed() const;
  [[nodiscard]] int64_t time_of(uint64_t word) const;
  void begin(std::span<const uint64_t> words, int64_t time);
  void end(std::span<const uint64_t> words, int64_t time);

  const Node& node_;
  SampleLayout layout_;
  bool fingerprints_;
  Clock::time_point start_ = Clock::now();
  TraceFile file_;
  std::array<uint64_t, kSlowPaths> slow_calls_{};
  TraceRecord record_;
  std::optional<uint64_t> device_start_;  // `start_`, by the device's clock.
  std::vector<uint64_t> last_;            // The previous sample, unless it was lost.
  int64_t last_time_ = 0;
  std::vector<int> neighbour_of_;  // Each rank's index as a neighbour, or -1.
  std::vector<Flow> flows_;        // By neighbour.
};

}  // namespace ferry
