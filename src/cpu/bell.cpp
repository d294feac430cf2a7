#include "cpu/bell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

#include "core/system.h"

namespace ferry::cpu {

void Bell::ring() {
  if (sleepers.load() == 0) return;
  rings.fetch_add(1);
  ::syscall(SYS_futex, &rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

Listener::~Listener() {
  if (registered_) bell_.sleepers.fetch_sub(1);
}

bool Listener::pause(std::chrono::nanoseconds longest) {
  if (spins_ > 0) {
    --spins_;
    relax();
    return false;
  }
  if (registered_) {
    const timespec limit{longest.count() / 1'000'000'000, longest.count() % 1'000'000'000};
    ::syscall(SYS_futex, &bell_.rings, FUTEX_WAIT, heard_, &limit, nullptr, 0);
  } else {
    // No sleep yet: the caller must look once more now that ringers know of this thread.
    bell_.sleepers.fetch_add(1);
    registered_ = true;
  }
  heard_ = bell_.rings.load();
  return true;
}

}  // namespace ferry::cpu
