// Sends and receives segments' descriptors as SCM_RIGHTS, and checks who is at the other end.
#include "engine/group/fd_exchange.h"

#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace ferry {
namespace {

struct FdHeader {
  Nonce group;
  int64_t rank;
  Segments* segments;  // Set only between threads of one process. The receiver deletes it.
};

// One message, with room for its descriptors.
struct Packet {
  explicit Packet(FdHeader& header) : payload{&header, sizeof header} {
    message.msg_iov = &payload;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  iovec payload;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(FdExchange::kMaxSegments * sizeof(int))> control{};
  msghdr message{};
};

// A socket's address in the abstract namespace, so that the name vanishes with the socket.
struct Address {
  explicit Address(const Nonce& nonce) {
    const std::string name = text("ferry-", std::hex, nonce[0], "-", nonce[1]);
    value.sun_family = AF_UNIX;
    name.copy(value.sun_path + 1, name.size());
    bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }
  sockaddr_un value{};
  socklen_t bytes;
};

Descriptor open_socket() {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  check_system(socket.get(), "open a Unix socket");
  return socket;
}

// The credentials of the process at the other end, as the kernel vouches for them.
ucred peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  check_system(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes),
               "identify a peer's process");
  return peer;
}

// The index of a socket that is readable, or -1.
int readable(std::vector<pollfd> sockets, int milliseconds) {
  int ready = 0;
  do {
    ready = ::poll(sockets.data(), sockets.size(), milliseconds);
  } while (ready < 0 && errno == EINTR);
  if (check_system(ready, "wait for a peer") == 0) return -1;
  return static_cast<int>(std::ranges::find_if(sockets, &pollfd::revents) - sockets.begin());
}

}  // namespace

Nonce random_nonce() {
  Nonce nonce{};
  check_system(::getrandom(nonce.data(), sizeof nonce, 0), "get random bytes");
  return nonce;
}

FdExchange::FdExchange() : address_(random_nonce()), listener_(open_socket()) {
  const Address address(address_);
  check_system(::bind(listener_.get(), address.get(), address.bytes), "bind a Unix socket");
  check_system(::listen(listener_.get(), SOMAXCONN), "listen on a Unix socket");
}

void FdExchange::send(const Nonce& to, int to_rank, const Nonce& group, int rank,
                      const Segments& segments) {
  const Descriptor socket = open_socket();
  const Address address(to);
  check_system(::connect(socket.get(), address.get(), address.bytes),
               text("reach rank ", to_rank, ", which may have died"));
  const ucred peer = peer_of(socket);
  if (peer.uid != ::geteuid()) {
    blame_environment("rank ", to_rank, " runs as user ", peer.uid, " and rank ", rank, " as user ",
                      ::geteuid(), "; start all ranks as one user");
  }

  auto local = peer.pid == ::getpid() ? std::make_unique<Segments>(segments) : nullptr;
  FdHeader header{group, rank, local.get()};
  Packet packet(header);
  packet.message.msg_controllen = local ? 0 : CMSG_SPACE(segments.size() * sizeof(int));
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.message); rights != nullptr) {
    rights->cmsg_len = CMSG_LEN(segments.size() * sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    for (size_t i = 0; i < segments.size(); ++i) {
      const int fd = segments[i]->descriptor();
      std::memcpy(CMSG_DATA(rights) + i * sizeof fd, &fd, sizeof fd);
    }
  }
  check_system(::sendmsg(socket.get(), &packet.message, MSG_NOSIGNAL),
               text("share memory with rank ", to_rank));
  std::ignore = local.release();
}

bool FdExchange::receive(const Nonce& group, PeerSegments& segments) {
  for (const auto deadline = deadline_after(0.02); Clock::now() < deadline;) {
    std::vector<pollfd> sockets;
    sockets.reserve(accepted_.size() + 1);
    for (const Descriptor& accepted : accepted_) sockets.push_back({accepted.get(), POLLIN, 0});
    sockets.push_back({listener_.get(), POLLIN, 0});
    const int ready = readable(std::move(sockets), 20);
    if (ready < 0) break;
    if (ready == std::ssize(accepted_)) {
      Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      check_system(socket.get(), "accept a peer");
      if (peer_of(socket).uid == ::geteuid()) {
        accepted_.push_back(std::move(socket));
        continue;
      }
    } else {
      const Descriptor socket = std::move(accepted_[ready]);
      accepted_.erase(accepted_.begin() + ready);
      if (open(socket, group, segments)) return true;
    }
    ++refused_;
  }
  return false;
}

bool FdExchange::open(const Descriptor& socket, const Nonce& group, PeerSegments& segments) {
  FdHeader header{};
  Packet packet(header);
  const ssize_t bytes = ::recvmsg(socket.get(), &packet.message, MSG_CMSG_CLOEXEC);
  segments = {static_cast<int>(header.rank), {}, {}};
  const cmsghdr* rights = bytes > 0 ? CMSG_FIRSTHDR(&packet.message) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      segments.descriptors.emplace_back(fd);
    }
  }
  if (bytes != sizeof header || header.group != group) return false;
  if ((packet.message.msg_flags & MSG_CTRUNC) != 0) {
    blame_environment("cannot receive rank ", header.rank,
                      "'s memory. Raise the limit on open files (ulimit -n)");
  }
  if (peer_of(socket).pid == ::getpid() && header.segments != nullptr) {
    segments.segments = std::move(*std::unique_ptr<Segments>(header.segments));
  }
  return true;
}

}  // namespace ferry
