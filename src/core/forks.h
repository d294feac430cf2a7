// Lets an object act around each fork() of the process that made it.
#pragma once

#include <cstdint>
#include <functional>

namespace ferry {

// How many forks lie between this process and the one that first asked. It tells a child from its
// parent with no system call.
uint64_t forks_so_far();

class ForkHandler {
 public:
  // `after` runs in both processes. Neither function runs for the forks of a child.
  ForkHandler(std::function<void()> before, std::function<void(bool in_child)> after);
  ForkHandler(const ForkHandler&) = delete;
  ForkHandler& operator=(const ForkHandler&) = delete;
  ~ForkHandler();

 private:
  static void before_fork() noexcept;
  static void after_fork(bool in_child) noexcept;

  std::function<void()> before_;
  std::function<void(bool in_child)> after_;
};

}  // namespace ferry
