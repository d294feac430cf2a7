// Sends and receives segments' descriptors as SCM_RIGHTS, and checks who is at the other end.
#include "engine/group/fd_exchange.h"

#include <fcntl.h>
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

// What a message between threads of one process carries in place of descriptors.
struct Local {
  Segments segments;
  std::shared_ptr<Descriptor> queue;
};

struct FdHeader {
  Nonce group;
  int64_t rank;
  Local* local;      // The receiver deletes it.
  size_t has_queue;  // The first descriptor is that of a queue.
  size_t count;
  std::array<Extent::Kind, FdExchange::kMaxExtents> kinds;
  std::array<Segment::Range, FdExchange::kMaxExtents> ranges;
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
  alignas(
      cmsghdr) std::array<char, CMSG_SPACE((FdExchange::kMaxExtents + 1) * sizeof(int))> control{};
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

struct Outgoing {
  Nonce group;
  int rank;
  std::span<const Extent> extents;
  std::shared_ptr<Descriptor> queue;
};

void write_message(const Descriptor& socket, int to_rank, const Outgoing& message) {
  const auto& [group, rank, extents, queue] = message;
  auto local =
      peer_of(socket).pid == ::getpid() ? std::make_unique<Local>(Local{{}, queue}) : nullptr;
  FdHeader header{group, rank, local.get(), queue ? 1U : 0U, extents.size(), {}, {}};
  std::vector<Descriptor> descriptors;
  if (queue && !local) descriptors.emplace_back(::fcntl(queue->get(), F_DUPFD_CLOEXEC, 0));
  for (size_t i = 0; i < extents.size(); ++i) {
    const Extent& extent = extents[i];
    header.kinds.at(i) = extent.kind;
    header.ranges.at(i) = extent.range;
    if (local) {
      local->segments.push_back(extent.segment);
    } else if (extent.range.bytes > 0) {
      descriptors.push_back(extent.segment->share(extent.range));
    }
  }
  Packet packet(header);
  const size_t bytes = descriptors.size() * sizeof(int);
  packet.message.msg_controllen = bytes == 0 ? 0 : CMSG_SPACE(bytes);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.message); rights != nullptr) {
    rights->cmsg_len = CMSG_LEN(bytes);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    for (size_t i = 0; i < descriptors.size(); ++i) {
      const int fd = descriptors[i].get();
      std::memcpy(CMSG_DATA(rights) + i * sizeof fd, &fd, sizeof fd);
    }
  }
  check_system(::sendmsg(socket.get(), &packet.message, MSG_NOSIGNAL),
               text("share memory with rank ", to_rank));
  std::ignore = local.release();
}

bool read_message(const Descriptor& socket, const Nonce& group, PeerExtents& from) {
  FdHeader header{};
  Packet packet(header);
  const ssize_t bytes = ::recvmsg(socket.get(), &packet.message, MSG_CMSG_CLOEXEC);
  std::vector<Descriptor> descriptors;
  const cmsghdr* rights = bytes > 0 ? CMSG_FIRSTHDR(&packet.message) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      descriptors.emplace_back(fd);
    }
  }
  if (bytes != sizeof header || header.group != group || header.count > FdExchange::kMaxExtents)
    return false;
  if ((packet.message.msg_flags & MSG_CTRUNC) != 0) {
    blame_environment("cannot receive rank ", header.rank,
                      "'s memory. Raise the limit on open files (ulimit -n)");
  }
  const std::unique_ptr<Local> local(peer_of(socket).pid == ::getpid() ? header.local : nullptr);
  from = {static_cast<int>(header.rank), {}, local ? local->queue : nullptr};
  auto descriptor = descriptors.begin();
  if (header.has_queue != 0 && descriptor != descriptors.end())
    from.queue = std::make_shared<Descriptor>(std::move(*descriptor++));
  for (size_t i = 0; i < header.count; ++i) {
    from.extents.push_back({header.kinds.at(i), header.ranges.at(i), {}, {}});
    Extent& extent = from.extents.back();
    if (local) extent.segment = local->segments.at(i);
    if (extent.range.bytes > 0 && descriptor != descriptors.end())
      extent.descriptor = std::move(*descriptor++);
  }
  return true;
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
                      std::span<const Extent> extents, const std::shared_ptr<Descriptor>& queue) {
  const Descriptor socket = open_socket();
  const Address address(to);
  check_system(::connect(socket.get(), address.get(), address.bytes),
               text("reach rank ", to_rank, ", which may have died"));
  const ucred peer = peer_of(socket);
  if (peer.uid != ::geteuid()) {
    blame_environment("rank ", to_rank, " runs as user ", peer.uid, " and rank ", rank, " as user ",
                      ::geteuid(), "; start all ranks as one user");
  }
  write_message(socket, to_rank, {group, rank, extents, queue});
}

bool FdExchange::receive(const Nonce& group, PeerExtents& from) {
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
      if (read_message(socket, group, from)) return true;
    }
    ++refused_;
  }
  return false;
}

FdQueue::FdQueue() {
  std::array<int, 2> ends{};
  check_system(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends.data()),
               "open a Unix socket");
  exit_ = Descriptor(ends[0]);
  entrance_ = std::make_shared<Descriptor>(ends[1]);
}

// A thread's unread message owns its segments.
FdQueue::~FdQueue() {
  ::shutdown(exit_.get(), SHUT_RD);
  try {
    for (PeerExtents unread{}; receive(unread);) {
    }
  } catch (const Error&) {
    // Closing the socket frees the rest.
  }
}

// Both ends of a pair of sockets have the credentials of the process that made it.
void FdQueue::send(const Descriptor& entrance, int to_rank, int rank,
                   std::span<const Extent> extents) {
  write_message(entrance, to_rank, {{}, rank, extents, nullptr});
}

bool FdQueue::receive(PeerExtents& from) const { return read_message(exit_, {}, from); }

}  // namespace ferry
