// What carries messages between nodes. It knows nothing of tokens, and promises no order: messages
// to one peer may arrive, and their payloads may land, in any order. Each arrives once and whole,
// unless the peer is reported lost.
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

// The body of a message that has arrived. The receiver decides where it lands, so no peer can name
// an address. Destroying one that was never fetched discards it.
class Payload {
 public:
  enum class State : uint8_t { kMoving, kLanded, kFailed };

  virtual ~Payload() = default;
  [[nodiscard]] virtual size_t bytes() const = 0;
  // Starts it on its way to `to`. At most once, and never from inside Link::progress.
  virtual void fetch(std::byte* to) = 0;
  // After `fetch`. Link::progress moves it on.
  [[nodiscard]] virtual State state() = 0;
};

// What a rank asks of its link.
struct LinkNeeds {
  std::string gpu_bus_id;    // As 0000:3b:00.0. Empty on the CPU.
  int64_t locked_bytes = 0;  // Of host memory, which it may expose.
  bool one_host = false;     // All ranks share one network namespace, so loopback reaches them.
  int local_index = 0;       // Spreads a node's ranks over NICs that are equally near.
};

struct LinkTraits {
  std::string library;   // As "UCX 1.22.0".
  std::string fallback;  // Why it does without RDMA, with the remedy. Empty if it was asked to.
  bool rdma_required = false;
  bool gpu_memory = false;  // GPU memory should be handed to it as it is.
};

// What really carries the payloads to one peer.
struct Transport {
  std::string name;  // As "rc_verbs/mlx5_0:1" or "tcp/ib0". Several are joined by commas.
  bool rdma = false;
};

// One thread at a time may use it, but any may call `wake`. Failures are thrown as Error.
class Link {
 public:
  // Called from inside `progress`, and must not call the link.
  class Listener {
   public:
    // Anybody may have sent this. `payload` is null for a message without one.
    virtual void on_message(Bytes envelope, std::unique_ptr<Payload> payload) = 0;
    // At most once for a peer. Later messages to it are dropped.
    virtual void on_lost(int peer, const std::string& why) = 0;

   protected:
    ~Listener() = default;
  };

  static constexpr size_t kLargestEnvelope = 128;

  // Waits for no peer. Every Payload is destroyed first, and all memory that it was given after.
  virtual ~Link() = default;

  [[nodiscard]] virtual const LinkTraits& traits() const = 0;
  // Registers memory that payloads will leave from and land in. False if it is GPU memory and this
  // link cannot use it. Small payloads may also lie in host memory that was never exposed.
  virtual bool register_memory(std::span<std::byte> memory, bool on_gpu) = 0;

  [[nodiscard]] virtual std::vector<std::byte> address() const = 0;
  // `peer` is a rank. It connects to this one too, and both then have to call `progress`.
  virtual void connect(int peer, Bytes address) = 0;
  // As chosen at `connect`. It is final once messages have gone both ways.
  [[nodiscard]] virtual Transport transport(int peer) const = 0;

  // Never blocks. Copies the envelope, and reads the payload at any time until it has landed.
  virtual void send(int peer, Bytes envelope, Bytes payload) = 0;
  // The same for one that will land in GPU memory, where the peer should not have to copy it.
  virtual void send_to_gpu(int peer, Bytes envelope, Bytes payload) {
    send(peer, envelope, payload);
  }
  // Returns whether anything happened.
  virtual bool progress(Listener& listener) = 0;
  // Returns once `progress` has work, `wake` has been called since the last sleep, or time is up.
  virtual void sleep(std::chrono::microseconds longest) = 0;
  virtual void wake() = 0;
};

}  // namespace ferry
