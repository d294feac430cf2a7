// Lets a waiting thread sleep on a futex, in any process that maps the queue. Spinning alone would
// not do, because ranks may outnumber cores.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ferry::cpu {

// A waker stores the value that is awaited and then reads `sleepers`. A waiter raises `sleepers`
// and then reads that value. All four accesses are sequentially consistent, so at least one side
// sees the other's write, and no wake-up is lost.
struct WaitQueue {
  std::atomic<uint32_t> wakeups;
  std::atomic<uint32_t> sleepers;

  void wake_all();
};

// Paces one wait: a brief spin, and then sleeps that `wake_all` ends. The caller rereads the value
// that it waits for after every pause.
class Backoff {
 public:
  Backoff(WaitQueue& queue, int spins) : queue_(queue), spins_(spins) {}
  Backoff(const Backoff&) = delete;
  Backoff& operator=(const Backoff&) = delete;
  ~Backoff();

  // Sleeps for at most `longest`. Returns false while the wait is still in its spin.
  bool pause(std::chrono::nanoseconds longest);

 private:
  WaitQueue& queue_;
  int spins_;
  bool registered_ = false;
  uint32_t wakeups_seen_ = 0;
};

}  // namespace ferry::cpu
