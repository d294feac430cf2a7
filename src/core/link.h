// The interface of a transport: what carries messages between nodes. It knows nothing of tokens.
//
// A message is a small envelope and an optional payload. A link promises no order: messages to one
// peer may arrive, and their payloads may land, in any order. Each arrives once and whole, unless
// the peer is reported lost. engine/proxy/ordered_link.h builds an order on top of that. Here a
// "peer" is the rank at the other end, which the engine calls a neighbour.
//
// To add a transport:
// 1. Implement Link and Payload in a new folder under src/net, as net/ucx/link.cpp and
//    net/ucx/payload.cpp do, and list its files in src/net/CMakeLists.txt.
// 2. Return it from open_link and dry_run_link in net/open.cpp, so that `ferry-ep doctor` reports
//    what a job would do. net/probe/choice.cpp reads FERRY_TRANSPORT, and needs a name for it.
// 3. Give the folder its place in the ORDER of scripts/layers.py.
// 4. Teach the diagnostics. These know only UCX: its limits in net/probe/choice_obstacles.cpp, its
//    facts in api/probe_answers.cpp, and its advice in python/ferry_ep/cli/doctor.
// The engine needs no change. tests/native/link/reordering_link.cpp is a small, complete example.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace ferry {

using Bytes = std::span<const std::byte>;

// The body of a message that has arrived. The receiver decides where it lands. Destroying one that
// was never fetched discards it.
class Payload {
 public:
  enum class State : uint8_t { kMoving, kLanded, kFailed };

  virtual ~Payload() = default;
  [[nodiscard]] virtual size_t bytes() const = 0;
  // Starts moving the bytes to `to`. Call it at most once, and never from inside Link::progress.
  virtual void fetch(std::byte* to) = 0;
  // How far the fetch has come. Link::progress advances it.
  [[nodiscard]] virtual State state() = 0;
};

// Ports on which a link was open, but did not reach its peers.
struct FailedTrial {
  std::vector<std::string> ports;
  std::string why;  // With the remedy.
};

// What a rank asks of its link.
struct LinkNeeds {
  std::string gpu_bus_id;    // The GPU's PCI address, as 0000:3b:00.0. It is empty on the CPU.
  int64_t locked_bytes = 0;  // How much host memory the rank may register.
  bool one_host = false;     // All ranks share one network namespace, so loopback reaches them.
  int local_index = 0;       // Spreads a node's CPU ranks over NICs that are equally near.
  std::string library_path;  // Folders to search first for the link's library, as in PATH.
  // With each of these the link takes other ports, and in the end none.
  std::vector<FailedTrial> failed_trials;
};

struct LinkTraits {
  std::string library;             // As "UCX 1.22.0".
  std::vector<std::string> ports;  // The RDMA ports that it has open, as "mlx5_0:1".
  bool ports_read = false;         // They can read a peer's memory, as datagrams cannot.
  // These three say why the link is slower than the machine could make it, with the remedy. Each is
  // empty if the user asked for that.
  std::string fallback;   // Why it has no port.
  std::string detour;     // Why it has other ports than the GPU's own.
  std::string staging;    // Why the ports cannot reach GPU memory. `register_memory` may set this.
  std::string near_cpus;  // The CPUs near the GPU, as "0-15,32-47". Empty if they are unknown.
  bool rdma_required = false;
  bool gpu_memory = false;           // The link may take GPU memory.
  bool gpu_memory_required = false;  // It then does so even where that costs CUDA calls.
};

// What really carries the payloads to one peer.
struct Transport {
  std::string name;      // As "rc_verbs/mlx5_0:1" or "tcp/ib0". Several are joined by commas.
  bool rdma = false;     // The NICs move every large payload, with no CPU copying it.
  bool on_port = false;  // Some of it goes through an RDMA port, if only as copied packets.
  // What would give it RDMA, if it has none though both ends have ports.
  const char* remedy = "";
};

// One thread at a time may use a link, but any thread may call `wake`. Failures are thrown as
// Error.
class Link {
 public:
  // Receives the link's events. Its functions run inside `progress`, and must not call the link.
  class Listener {
   public:
    // The sender is not authenticated, so the listener must check the envelope. `payload` is null
    // for a message without one.
    virtual void on_message(Bytes envelope, std::unique_ptr<Payload> payload) = 0;
    // Called at most once for each peer. Later messages to that peer are dropped.
    virtual void on_lost(int peer, const std::string& why) = 0;

   protected:
    ~Listener() = default;
  };

  static constexpr size_t kLargestEnvelope = 128;
  static constexpr size_t kLargestKey = 1024;

  // Waits for no peer. The caller destroys every Payload before the link, and frees registered
  // memory only after it.
  virtual ~Link() = default;

  [[nodiscard]] virtual const LinkTraits& traits() const = 0;
  // Registers memory that payloads will leave from and land in. Returns false if it is GPU memory
  // and this link cannot use it. Small payloads may also lie in host memory that was never
  // registered.
  virtual bool register_memory(std::span<std::byte> memory, bool on_gpu) = 0;
  // Undoes that, if the memory is registered, and so voids its keys. The peers have all that was
  // sent from it, and nothing is on its way to it.
  virtual void unregister_memory(std::span<std::byte> /*memory*/) {}

  // What a peer passes to `connect`. The ranks exchange their addresses through an all-gather.
  [[nodiscard]] virtual std::vector<std::byte> address() const = 0;
  // `peer` is a rank, which connects to this one too. Both then have to call `progress`.
  virtual void connect(int peer, Bytes address) = 0;
  // The transport that was chosen at `connect`. It is final once messages have gone both ways.
  [[nodiscard]] virtual Transport transport(int peer) const = 0;

  // Never blocks. Copies the envelope, and reads the payload at any time until it has landed.
  virtual void send(int peer, Bytes envelope, Bytes payload) = 0;
  // Like `send`, for a payload that will land in GPU memory, where the peer should not have to copy
  // it.
  virtual void send_to_gpu(int peer, Bytes envelope, Bytes payload) {
    send(peer, envelope, payload);
  }

  // A link may also let a peer write to memory that this rank has published, which spares a message
  // the rendezvous. One that does not implements none of these three.
  //
  // Gives the key to a part of the registered memory, for that peer's `attach`, or nothing.
  virtual std::vector<std::byte> publish(int /*peer*/, std::span<std::byte> /*memory*/) {
    return {};
  }
  // The key is what that peer's `publish` gave, and replaces any earlier one. Throws if it makes
  // no sense.
  virtual void attach(int /*peer*/, Bytes /*key*/) {}
  // Like `send`, but writes the payload at `offset` of what the peer has published. Only once it
  // has landed does the peer get the envelope, as a message with no payload. Returns false, having
  // done nothing, if the link cannot do that or would be quicker with `send`.
  virtual bool put(int /*peer*/, Bytes /*envelope*/, Bytes /*payload*/, size_t /*offset*/) {
    return false;
  }

  // Advances all transfers, reports new events to `listener`, and returns whether anything
  // happened.
  virtual bool progress(Listener& listener) = 0;
  // Returns once `progress` has work, `wake` has been called since the last sleep, or time is up.
  virtual void sleep(std::chrono::microseconds longest) = 0;
  virtual void wake() = 0;
};

}  // namespace ferry
