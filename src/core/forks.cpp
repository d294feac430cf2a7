// Keeps the process's fork handlers in one set, which a single pthread_atfork registration serves.
#include "core/forks.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <set>

namespace ferry {
namespace {

struct Handlers {
  std::mutex mutex;
  std::set<ForkHandler*> all;
};

// Never destroyed: a framework may free its tensors after the static objects are gone.
Handlers& handlers() {
  static auto* const kept = new Handlers;  // NOLINT(*-owning-memory)
  return *kept;
}

std::atomic<uint64_t> forks;  // NOLINT(*-avoid-non-const-global-variables)

}  // namespace

uint64_t forks_so_far() {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

ForkHandler::ForkHandler(std::function<void()> before, std::function<void(bool)> after)
    : before_(std::move(before)), after_(std::move(after)) {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  const std::scoped_lock lock(handlers().mutex);
  handlers().all.insert(this);
}

ForkHandler::~ForkHandler() {
  const std::scoped_lock lock(handlers().mutex);
  handlers().all.erase(this);
}

void ForkHandler::before_fork() noexcept {
  handlers().mutex.lock();
  for (const ForkHandler* handler : handlers().all) handler->before_();
}

void ForkHandler::after_fork(bool in_child) noexcept {
  for (const ForkHandler* handler : handlers().all) handler->after_(in_child);
  if (in_child) handlers().all.clear();
  handlers().mutex.unlock();
}

}  // namespace ferry
