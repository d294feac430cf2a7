// Sleeps until a worker has an event, or another thread says so.
#pragma once

#include <atomic>

#include "core/system.h"
#include "net/ucx/session.h"

namespace ferry::net::ucx {

class Sleeper {
 public:
  explicit Sleeper(const Session& session);

  // Only once the worker has nothing left to do. Returns at once if woken since the last sleep.
  void sleep(std::chrono::microseconds longest);
  // From any thread. It makes a system call only if there is a sleeper.
  void wake();

 private:
  const Session& session_;
  int events_ = -1;  // The worker's own.
  Descriptor wake_fd_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;
};

}  // namespace ferry::net::ucx
