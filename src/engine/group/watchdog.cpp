// Detects a peer's death by a robust mutex, which each rank's watchdog thread holds while it lives.
#include "engine/group/watchdog.h"

#include <cerrno>

#include "core/thread.h"

namespace ferry {
namespace {

// The kernel marks a robust mutex as soon as its owner's thread ends, which is long before the
// process's memory and sockets are gone. Unlike a descriptor, it does not pass to a forked child.
void make_robust(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = ::pthread_mutex_init(&mutex, &attributes);
  check_system(errno == 0 ? 0 : -1, "make a robust mutex");
  ::pthread_mutexattr_destroy(&attributes);
}

bool has_died(StatusPage& status_page) {
  if (status_page.closed.load()) return false;
  const int status = ::pthread_mutex_trylock(&status_page.alive_mutex);
  if (status == 0 || status == EOWNERDEAD) ::pthread_mutex_unlock(&status_page.alive_mutex);
  return (status == EOWNERDEAD || status == ENOTRECOVERABLE) && !status_page.closed.load();
}

}  // namespace

Watchdog::Watchdog(StatusPage& own) : own_(own) {
  make_robust(own.alive_mutex);
  thread_ = start_thread([this] { run(); });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return started_; });
}

Watchdog::~Watchdog() {
  own_.closed.store(true);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Watchdog::watch(std::vector<Peer> peers, std::chrono::milliseconds period,
                     std::function<void()> on_check) {
  const std::scoped_lock lock(mutex_);
  peers_ = std::move(peers);
  period_ = period;
  on_check_ = std::move(on_check);
}

void Watchdog::run() {
  ::pthread_setname_np(::pthread_self(), "ferry-watch");
  ::pthread_mutex_lock(&own_.alive_mutex);
  {
    std::unique_lock lock(mutex_);
    started_ = true;
    changed_.notify_all();
    do {
      own_.heartbeat();
      check_peers();
      if (on_check_) on_check_();
    } while (!changed_.wait_for(lock, period_, [&] { return stopping_; }));
  }
  ::pthread_mutex_unlock(&own_.alive_mutex);
}

void Watchdog::check_peers() {
  for (const Peer& peer : peers_) {
    // The losses that a peer knew of come first in the list, since one may have caused its death.
    // Those of a rank that masks have made another node are its own affair.
    if (peer.copy == peer.status_page) {
      for (const int rank : peer.status_page->lost.since(0)) own_.lost.add(rank);
    }
    if (peer.copy->died.load() || has_died(*peer.status_page)) {
      peer.copy->died.store(true);
      own_.lost.add(peer.rank);
    }
  }
}

}  // namespace ferry
