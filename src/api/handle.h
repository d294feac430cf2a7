// What a ferry_comm holds, and how a function of the C API enters it.
#pragma once

#include <cstring>
#include <mutex>

#include "api/boundary.h"
#include "core/forks.h"
#include "engine/communicator.h"

struct ferry_comm {
  std::recursive_mutex mutex;
  bool busy = false;  // A call is under way, and its callback may be running the caller's code.
  std::unique_ptr<ferry::Communicator> open;  // Null once closed.
  std::weak_ptr<ferry::Heap> heap;            // Its blocks may outlive the communicator.
  uint64_t forks = ferry::forks_so_far();
};

namespace ferry::api {

// One call at a time. A second from the same thread could never get its turn, so it is refused.
class Exclusive {
 public:
  explicit Exclusive(ferry_comm& comm) : comm_(comm), lock_(comm.mutex) {
    require(!comm.busy, "this thread is inside another call of the communicator. ",
            "From a signal handler, raise an exception instead");
    comm.busy = true;
  }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;
  ~Exclusive() { comm_.busy = false; }

 private:
  ferry_comm& comm_;
  std::scoped_lock<std::recursive_mutex> lock_;
};

template <class Body>
ferry_status with_open(ferry_comm* comm, const char* name, Body body) noexcept {
  return guarded(name, [&] {
    // This comes before the lock, which another of the parent's threads may have held at the fork.
    require(present(comm, "the communicator").forks == ferry::forks_so_far(),
            "this process is a fork of the one that made the communicator. Make one of its own");
    const Exclusive call(*comm);
    require(comm->open != nullptr, "the communicator is closed");
    comm->open->follow_peers();
    body(*comm->open);
  });
}

// Runs `read`, which checks an operation's structs. If they are bad, the peers must be told too.
template <class Read>
auto read_or_refuse(Communicator& ep, int op, ferry_stream stream, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    ep.sequencer().refuse(op, /*host_waits=*/false, error, stream);
  }
}

// Writes a result, but neither its size tag nor anything past the end of the caller's struct.
template <class T>
void fill(T& result, T value) {
  value.size = result.size;
  std::memcpy(&result, &value, std::min(value.size, sizeof value));
}

}  // namespace ferry::api
