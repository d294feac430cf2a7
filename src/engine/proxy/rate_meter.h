// Measures how fast a link brings one neighbour's messages, whenever it has any to bring. Time that
// the sender spent on other things does not count, which tells a slow link from a slow rank.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace ferry {

class RateMeter {
 public:
  // One thread calls this, for each message in turn. `sent` is by the neighbour's clock.
  void record(uint64_t sent, int64_t now, int64_t bytes) {
    // The quickest recent message's transit time is the offset between the clocks, plus the
    // latency. Older messages are forgotten, since clocks drift.
    const auto transit = static_cast<int64_t>(static_cast<uint64_t>(now) - sent);
    if (now >= forget_at_) {
      earlier_quickest_ = quickest_;
      quickest_ = transit;
      forget_at_ = now + kMemoryNs;
    }
    quickest_ = std::min(quickest_, transit);
    const uint64_t delay = static_cast<uint64_t>(transit) -
                           static_cast<uint64_t>(std::min(quickest_, earlier_quickest_));
    // Until the message before it had come, the link was busy with that one.
    busy_ns_.fetch_add(std::min(delay, static_cast<uint64_t>(now - last_)),
                       std::memory_order_relaxed);
    bytes_.fetch_add(bytes, std::memory_order_relaxed);
    last_ = now;
  }

  [[nodiscard]] uint64_t bytes() const { return bytes_.load(std::memory_order_relaxed); }
  [[nodiscard]] uint64_t busy_ns() const { return busy_ns_.load(std::memory_order_relaxed); }

 private:
  static constexpr int64_t kMemoryNs = 500'000'000;

  int64_t last_ = 0;
  int64_t forget_at_ = 0;
  int64_t quickest_ = INT64_MAX;
  int64_t earlier_quickest_ = INT64_MAX;
  std::atomic<uint64_t> bytes_;
  std::atomic<uint64_t> busy_ns_;
};

}  // namespace ferry
