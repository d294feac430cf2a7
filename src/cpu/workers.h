// The threads that run one communicator's CTAs on the CPU. The caller's own thread is worker 0.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "cpu/wait_queue.h"

namespace ferry::cpu {

class Workers {
 public:
  Workers(int count, int spins);
  ~Workers();

  // Runs task(0) ... task(count - 1) at once, and calls `idle` now and then while it waits for the
  // other threads.
  void run(int count, const std::function<void(int)>& task, const std::function<void()>& idle);

 private:
  void serve(int index);
  void stop();

  int spins_;
  const std::function<void(int)>* task_ = nullptr;  // Null tells the threads to quit.
  int count_ = 0;                                   // How many tasks the launch has.
  std::atomic<uint64_t> started_ = 0;
  std::atomic<int> running_ = 0;
  WaitQueue start_{};
  WaitQueue end_{};
  std::vector<std::thread> threads_;
};

}  // namespace ferry::cpu
