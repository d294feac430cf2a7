// Polls the worker's event descriptor together with an eventfd that `wake` writes.
#include "net/ucx/sleeper.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>

namespace ferry::net::ucx {

using namespace std::chrono_literals;

Sleeper::Sleeper(const Session& session)
    : session_(session),
      wake_fd_(check_system(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {
  session.check("report events",
                [&] { return session.api().worker_get_efd(session.worker(), &events_); });
}

void Sleeper::sleep(std::chrono::microseconds longest) {
  // Each side sets its flag and then reads the other's, so at least one of them sees both.
  asleep_ = true;
  if (!woken_ && longest > 0us && session_.api().worker_arm(session_.worker()) != Status::kBusy) {
    std::array<pollfd, 2> watched{{{events_, POLLIN, 0}, {wake_fd_.get(), POLLIN, 0}}};
    const timespec limit{.tv_sec = longest / 1s, .tv_nsec = (longest % 1s) / 1ns};
    ::ppoll(watched.data(), watched.size(), &limit, nullptr);
    eventfd_t wakeups = 0;
    if (watched[1].revents != 0) ::eventfd_read(wake_fd_.get(), &wakeups);
  }
  asleep_ = false;
  // This acquire pairs with the exchange in `wake`, so the caller finds what the waker wrote.
  woken_.exchange(false);
}

void Sleeper::wake() {
  if (!woken_.exchange(true) && asleep_) ::eventfd_write(wake_fd_.get(), 1);
}

}  // namespace ferry::net::ucx
