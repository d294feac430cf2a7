// The thread that keeps this rank's heartbeat going and notices the deaths of its peers. It needs
// neither the device nor the caller's thread.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/group/status_page.h"

namespace ferry {

class Watchdog {
 public:
  // From the constructor's return until the destructor, the death of this process shows on `own`.
  explicit Watchdog(StatusPage& own);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  struct Peer {
    int rank;
    StatusPage* status_page;
    StatusPage* copy;  // The page that this rank's node reads, which may be the same.
    std::shared_ptr<Segment> status_segment;
  };
  // Once in each `period`, adds the peers' deaths, and the losses that they know of, to
  // `own.lost`, and then calls `on_check`. Once this returns, an earlier callback is never called
  // again.
  void watch(std::vector<Peer> peers, std::chrono::milliseconds period,
             std::function<void()> on_check);

 private:
  void run();
  void check_peers();

  StatusPage& own_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool started_ = false;
  bool stopping_ = false;
  std::vector<Peer> peers_;
  std::chrono::milliseconds period_{100};
  std::function<void()> on_check_;
  std::thread thread_;
};

}  // namespace ferry
