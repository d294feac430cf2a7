// The thread that knows who is alive. It needs neither the device nor the caller's thread.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/group/status_page.h"

namespace ferry {

class Watchdog {
 public:
  // From its return until it is destroyed, the death of this process shows on `own`.
  explicit Watchdog(StatusPage& own);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  struct Peer {
    int rank;
    StatusPage* status_page;
    std::shared_ptr<Segment> status_segment;
  };
  // Looks out for the peers' deaths, and for the losses that they know of. It adds them to
  // `own.lost`, and then calls `react`, some ten times a second. No earlier one is called again.
  void watch(std::vector<Peer> peers, std::function<void()> on_check);

 private:
  void run();
  void check_peers();

  StatusPage& own_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool started_ = false;
  bool stopping_ = false;
  std::vector<Peer> peers_;
  std::function<void()> on_check_;
  std::thread thread_;
};

}  // namespace ferry
