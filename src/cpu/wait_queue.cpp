// The futex calls behind WaitQueue and Backoff.
#include "cpu/wait_queue.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

#include "core/system.h"

namespace ferry::cpu {

void WaitQueue::wake_all() {
  if (sleepers.load() == 0) return;
  wakeups.fetch_add(1);
  ::syscall(SYS_futex, &wakeups, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

Backoff::~Backoff() {
  if (registered_) queue_.sleepers.fetch_sub(1);
}

bool Backoff::pause(std::chrono::nanoseconds longest) {
  if (spins_ > 0) {
    --spins_;
    cpu_relax();
    return false;
  }
  if (registered_) {
    const timespec limit{longest.count() / 1'000'000'000, longest.count() % 1'000'000'000};
    ::syscall(SYS_futex, &queue_.wakeups, FUTEX_WAIT, wakeups_seen_, &limit, nullptr, 0);
  } else {
    // No sleep yet: the caller must look once more, now that wakers know of this thread.
    queue_.sleepers.fetch_add(1);
    registered_ = true;
  }
  wakeups_seen_ = queue_.wakeups.load();
  return true;
}

}  // namespace ferry::cpu
