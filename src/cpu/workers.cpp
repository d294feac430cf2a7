// Starts the worker threads, and hands each launch to them.
#include "cpu/workers.h"

#include "core/thread.h"

namespace ferry::cpu {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

Workers::Workers(int count, int spins) : spins_(spins) {
  try {
    threads_.reserve(count);
    for (int index = 1; index < count; ++index) {
      threads_.push_back(start_thread(&Workers::serve, this, index));
    }
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  task_ = nullptr;
  started_.fetch_add(1);
  start_.wake_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::run(int count, const std::function<void(int)>& task,
                  const std::function<void()>& idle) {
  // The increment of `started_` publishes `task_` and `count_` to the load of `started_` in
  // `serve`. Each thread's decrement of `running_` publishes its task's writes to the load below.
  if (count > 1) {
    task_ = &task;
    count_ = count;
    running_.store(static_cast<int>(threads_.size()));  // Idle threads report back too.
    started_.fetch_add(1);
    start_.wake_all();
  }
  task(0);
  for (Backoff backoff(end_, spins_); running_.load() != 0;) {
    if (backoff.pause(20ms)) idle();
  }
}

void Workers::serve(int index) {
  for (uint64_t served = 0;; ++served) {
    for (Backoff backoff(start_, spins_); started_.load() == served;) backoff.pause(60s);
    if (task_ == nullptr) return;
    if (index < count_) (*task_)(index);
    if (running_.fetch_sub(1) == 1) end_.wake_all();
  }
}

}  // namespace ferry::cpu
