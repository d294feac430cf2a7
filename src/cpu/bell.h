// Lets a waiting thread sleep, in any process that maps the bell. Ranks may outnumber cores.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ferry::cpu {

// A ringer stores its news and then reads `sleepers`; a listener raises `sleepers` and then reads
// the news. All four are sequentially consistent, so one of the two sees the other.
struct Bell {
  std::atomic<uint32_t> rings;
  std::atomic<uint32_t> sleepers;

  void ring();
};

// Paces one wait: a brief spin, then sleeps that a ring ends. The caller rereads what it waits for
// after every pause.
class Listener {
 public:
  Listener(Bell& bell, int spins) : bell_(bell), spins_(spins) {}
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  // Returns false while it is still spinning.
  bool pause(std::chrono::nanoseconds longest);

 private:
  Bell& bell_;
  int spins_;
  bool registered_ = false;
  uint32_t heard_ = 0;
};

}  // namespace ferry::cpu
