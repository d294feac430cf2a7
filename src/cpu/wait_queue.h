// Lets a waiting thread sleep, in any process that maps the bell. Ranks may outnumber cores.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ferry::cpu {

// A ringer stores its news and then reads `sleepers`; a listener raises `sleepers` and then reads
// the news. All four are sequentially consistent, so one of the two sees the other.
struct WaitQueue {
  std::atomic<uint32_t> wakeups;
  std::atomic<uint32_t> sleepers;

  void wake_all();
};

// Paces one wait: a brief spin, then sleeps that a ring ends. The caller rereads what it waits for
// after every pause.
class Backoff {
 public:
  Backoff(WaitQueue& queue, int spins) : queue_(queue), spins_(spins) {}
  Backoff(const Backoff&) = delete;
  Backoff& operator=(const Backoff&) = delete;
  ~Backoff();

  // Returns false while it is still spinning.
  bool pause(std::chrono::nanoseconds longest);

 private:
  WaitQueue& queue_;
  int spins_;
  bool registered_ = false;
  uint32_t wakeups_seen_ = 0;
};

}  // namespace ferry::cpu
