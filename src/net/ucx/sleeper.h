// Sleeps until a worker has an event, or another thread says so.
#pragma once

#include <atomic>

#include "core/system.h"
#include "net/ucx/session.h"

namespace ferry::net::ucx {

class Sleeper {
 public:
  explicit Sleeper(const Session& session);

  // Call this only once the worker has nothing left to do. It returns at once if `wake` has been
  // called since the last sleep.
  void sleep(std::chrono::microseconds longest);
  // Any thread may call this. It makes a system call only if a thread is asleep.
  void wake();

 private:
  const Session& session_;
  int events_ = -1;  // The worker's event descriptor, which UCX owns.
  Descriptor wake_fd_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;
};

}  // namespace ferry::net::ucx
