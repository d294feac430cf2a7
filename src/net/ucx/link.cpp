// Implements Link on UCX's active messages and puts: connecting, sending, progress and the loss of
// a peer.
#include "net/ucx/link.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "core/system.h"
#include "net/ucx/payload.h"
#include "net/ucx/sleeper.h"

namespace ferry::net::ucx {
namespace {

using namespace std::chrono_literals;

constexpr unsigned kMessageId = 0;
// Below this, copying a payload at both ends costs less than the round trip of an RDMA read, or of
// a put's acknowledgement.
constexpr size_t kSmallestRead = 16 << 10;
// How long the destructor waits for the last messages to leave, and then again for the connections
// to close.
constexpr auto kCloseTimeout = 20ms;
// Nothing that arrives by SRD ends a sleep.
constexpr auto kLongestSleepOnSrd = 50us;

constexpr const char* kForRefusal =
    "The host's dmesg may say why. Load nvidia_peermem again after the NIC's driver, and use UCX "
    "1.18 or later. FERRY_GPUDIRECT=0 accepts pinned memory";

struct Envelope {
  std::array<std::byte, Link::kLargestEnvelope> bytes;
  size_t size = 0;

  void assign(Bytes from) {
    std::ranges::copy(from, bytes.begin());
    size = from.size();
  }
};

// A key is this, followed by UCX's own.
struct Published {
  uint64_t address;
  uint64_t bytes;
  uint64_t on_gpu;
};

class UcxLink final : public Link {
 public:
  UcxLink(std::unique_ptr<Session> session, LinkTraits traits, bool srd);
  ~UcxLink() override;

  [[nodiscard]] const LinkTraits& traits() const override { return traits_; }
  bool register_memory(std::span<std::byte> memory, bool on_gpu) override;
  void unregister_memory(std::span<std::byte> memory) override;
  [[nodiscard]] std::vector<std::byte> address() const override;
  void connect(int peer, Bytes address) override;
  [[nodiscard]] Transport transport(int peer) const override;
  void send(int peer, Bytes envelope, Bytes payload) override {
    post_send(peer, envelope, payload, /*to_gpu=*/false);
  }
  void send_to_gpu(int peer, Bytes envelope, Bytes payload) override {
    post_send(peer, envelope, payload, /*to_gpu=*/true);
  }
  std::vector<std::byte> publish(int peer, std::span<std::byte> memory) override;
  void attach(int peer, Bytes key) override;
  bool put(int peer, Bytes envelope, Bytes payload, size_t offset) override;
  bool progress(Listener& listener) override;
  void sleep(std::chrono::microseconds longest) override;
  void wake() override { sleeper_.wake(); }

 private:
  struct Peer {
    UcxLink* link;
    int rank;
    Endpoint* endpoint = nullptr;
    Status failure = Status::kOk;
    bool connectionless = false;
    mutable Transport transport;  // As last seen: UCX forgets the lanes of a lost peer.
    Published published{};
    RemoteKey* key = nullptr;
  };
  // UCX reads the header for as long as a send lasts.
  struct PendingSend {
    Peer* peer;
    Envelope envelope;
  };
  struct Arrival {
    Envelope envelope;
    std::unique_ptr<Payload> payload;
  };

  // UCX's callbacks only queue events, so the listener never runs, or throws, inside UCX.
  static Status on_arrival(void* link, const void* header, size_t header_bytes, void* data,
                           size_t bytes, const ArrivalParams* params) noexcept;
  static void on_sent(void* request, Status status, void* pending) noexcept;
  static void on_put_landed(void* request, Status status, void* pending) noexcept;
  static void on_error(void* peer, Endpoint* endpoint, Status status) noexcept;

  Peer& connected(int peer);
  PendingSend& hold(Peer& to, Bytes envelope);
  void post_send(int peer, Bytes envelope, Bytes payload, bool to_gpu);
  void start_send(PendingSend& pending, Bytes payload, bool to_gpu);
  void finish(PendingSend& pending, Status status);
  void lose(Peer& peer, Status status);
  [[nodiscard]] uint32_t protocol(const Peer& to, size_t bytes, const RequestParams& memory) const;
  [[nodiscard]] bool has_events() const { return moved_ || !arrivals_.empty() || !losses_.empty(); }
  bool progress_worker();
  void drain(const std::vector<Started>& operations);

  const Library& api_;
  LinkTraits traits_;
  const bool srd_;
  const bool user_threshold_ = !env_var("UCX_RNDV_THRESH").empty();
  std::unordered_map<int, Peer> peers_;
  std::deque<PendingSend> sends_;
  std::vector<PendingSend*> free_sends_;
  std::vector<PendingSend*> landed_puts_;  // Their envelopes are still to be sent.
  std::deque<Arrival> arrivals_;
  std::deque<const Peer*> losses_;
  bool needs_progress_ = true;  // The worker may have work that no event will announce.
  bool closing_ = false;        // The endpoints may be gone.
  bool moved_ = false;          // The worker has done work that `progress` has yet to report.

  Sleeper sleeper_;
  std::unique_ptr<Session> session_;  // Destroyed first, since that may run the callbacks.
};

UcxLink::UcxLink(std::unique_ptr<Session> session, LinkTraits traits, bool srd)
    : api_(session->api()),
      traits_(std::move(traits)),
      srd_(srd),
      sleeper_(*session),
      session_(std::move(session)) {
  const HandlerParams handler{.mask = HandlerParams::kId | HandlerParams::kFlags |
                                      HandlerParams::kCallback | HandlerParams::kArgument,
                              .id = kMessageId,
                              .flags = HandlerParams::kWholeMessages | HandlerParams::kKeepableData,
                              .callback = on_arrival,
                              .argument = this};
  Worker* worker = session_->worker();
  session_->check("receive messages",
                  [&] { return api_.worker_set_am_recv_handler(worker, &handler); });
}

UcxLink::~UcxLink() {
  const LogCapture capture;
  std::vector<Started> operations;
  const RequestParams plain{};
  for (const auto& [rank, peer] : peers_) {
    if (peer.failure == Status::kOk) operations.push_back(api_.ep_flush_nbx(peer.endpoint, &plain));
  }
  drain(operations);
  // Any other way of closing waits for the peer, but only a connection can be closed by force.
  closing_ = true;
  const RequestParams force{.mask = RequestParams::kFlags, .flags = RequestParams::kCloseByForce};
  for (const auto& [rank, peer] : peers_) {
    operations.push_back(api_.ep_close_nbx(peer.endpoint, peer.connectionless ? &plain : &force));
  }
  drain(operations);
  for (const Started operation : operations) {
    if (status_of(operation) == Status::kInProgress) api_.request_free(operation);
  }
  for (const auto& [rank, peer] : peers_) {
    if (peer.key != nullptr) api_.rkey_destroy(peer.key);
  }
}

// Drives the worker until the operations end or a moment has passed, discarding what arrives.
void UcxLink::drain(const std::vector<Started>& operations) {
  const auto running = [&](Started operation) {
    return status_of(operation) == Status::kInProgress &&
           api_.request_check_status(operation) == Status::kInProgress;
  };
  const Clock::time_point deadline = Clock::now() + kCloseTimeout;
  for (;;) {
    const bool busy = progress_worker();
    arrivals_.clear();
    if (std::ranges::none_of(operations, running) || Clock::now() >= deadline) return;
    if (!busy) sleeper_.sleep(1ms);
  }
}

bool UcxLink::register_memory(std::span<std::byte> memory, bool on_gpu) {
  if (on_gpu && !traits_.gpu_memory) return false;
  try {
    session_->register_memory(memory, on_gpu ? MemoryType::kCuda : MemoryType::kHost);
  } catch (const Error& error) {
    if (!on_gpu) {
      blame_environment(error.what(), ". Raise `ulimit -l`, lower window_bytes, or set ",
                        "FERRY_TRANSPORT=tcp");
    }
    traits_.staging = text(error.what(), ". ", kForRefusal);
    return false;
  }
  if (!on_gpu || traits_.ports.empty() || session_->ports_reach(memory)) return true;
  if (traits_.staging.empty()) {
    traits_.staging =
        text(traits_.library, " did not register GPU memory with the NIC. ", kForRefusal);
  }
  if (!traits_.gpu_memory_required) session_->unregister_memory(memory);
  return traits_.gpu_memory_required;
}

// A send uses its registration until it hears that the peer has the payload, which may be a moment
// after the peer does.
void UcxLink::unregister_memory(std::span<std::byte> memory) {
  const Clock::time_point deadline = deadline_after(1);
  while (free_sends_.size() < sends_.size() && Clock::now() < deadline) {
    if (progress_worker()) moved_ = true;
  }
  const LogCapture capture;
  session_->unregister_memory(memory);
}

// UCX's address, and then whether this end is on SRD.
std::vector<std::byte> UcxLink::address() const {
  std::vector<std::byte> address = session_->address();
  address.push_back(static_cast<std::byte>(srd_));
  return address;
}

// When asked to report a peer's failure, UCX reads memory over a connectionless transport only if
// the NIC can revoke a key, which EFA cannot. It would copy packets instead. So between two ranks
// on SRD it is not asked, and a dead peer shows by its silence. Both ends must choose alike.
void UcxLink::connect(int peer, Bytes address) {
  require(address.size() > 1, "rank ", peer, " has no address on the link");
  const bool connectionless = srd_ && address.back() != std::byte{0};
  const auto [entry, fresh] =
      peers_.try_emplace(peer, Peer{.link = this, .rank = peer, .connectionless = connectionless});
  require(fresh, "the link is already connected to rank ", peer);
  const EndpointParams params{
      .mask = EndpointParams::kAddress | EndpointParams::kErrorMode | EndpointParams::kErrorHandler,
      .address = reinterpret_cast<const Address*>(address.data()),
      .error_mode = connectionless ? 0 : EndpointParams::kReportPeerFailure,
      .on_error = on_error,
      .argument = &entry->second};
  Endpoint*& endpoint = entry->second.endpoint;
  needs_progress_ = true;
  try {
    endpoint = session_->connect(peer, params);
  } catch (const Error& error) {
    peers_.erase(entry);
    if (std::string_view(error.what()).find("tcp/lo - no route") != std::string_view::npos) {
      blame_environment(error.what(), ". ", api_.version.name(), " in ", api_.file.string(),
                        " cannot connect over loopback. Set FERRY_INTERFACE to another interface");
    }
    blame_environment(error.what(), ". Check that FERRY_TRANSPORT, FERRY_NIC and FERRY_INTERFACE ",
                      "put both ranks on one network. On RoCE without routes, set ",
                      "UCX_IB_ROCE_REACHABILITY_MODE=all");
  }
  entry->second.transport = session_->transport(endpoint);
}

Transport UcxLink::transport(int peer) const {
  const auto entry = peers_.find(peer);
  require(entry != peers_.end(), "the link is not connected to rank ", peer);
  const Peer& to = entry->second;
  if (to.failure == Status::kOk) to.transport = session_->transport(to.endpoint);
  return to.transport;
}

UcxLink::Peer& UcxLink::connected(int peer) {
  const auto entry = peers_.find(peer);
  require(entry != peers_.end(), "the link is not connected to rank ", peer);
  return entry->second;
}

UcxLink::PendingSend& UcxLink::hold(Peer& to, Bytes envelope) {
  require(envelope.size() <= kLargestEnvelope, "an envelope has ", envelope.size(),
          " bytes, but may have at most ", kLargestEnvelope);
  if (free_sends_.empty()) free_sends_.push_back(&sends_.emplace_back());
  PendingSend& pending = *free_sends_.back();
  free_sends_.pop_back();
  pending.peer = &to;
  pending.envelope.assign(envelope);
  return pending;
}

// Some EFAs read but cannot write, and UCX would imitate a put with copied packets.
std::vector<std::byte> UcxLink::publish(int peer, std::span<std::byte> memory) {
  if (connected(peer).connectionless) return {};
  std::vector<std::byte> key = session_->key_to(memory);
  if (key.empty() || sizeof(Published) + key.size() > kLargestKey || !transport(peer).rdma)
    return {};
  const Published published{reinterpret_cast<uintptr_t>(memory.data()), memory.size(),
                            session_->describe(memory).memory_type == MemoryType::kCuda ? 1U : 0U};
  const Bytes head = std::as_bytes(std::span(&published, 1));
  key.insert(key.begin(), head.begin(), head.end());
  return key;
}

void UcxLink::attach(int peer, Bytes key) {
  Peer& to = connected(peer);
  require(key.size() > sizeof(Published), "its key makes no sense");
  if (to.key != nullptr) api_.rkey_destroy(std::exchange(to.key, nullptr));
  if (to.failure != Status::kOk || !transport(peer).rdma) return;
  std::memcpy(&to.published, key.data(), sizeof(Published));
  session_->check("use a neighbour's key", [&] {
    return api_.ep_rkey_unpack(to.endpoint, key.subspan(sizeof(Published)).data(), &to.key);
  });
}

// The envelope follows a flush, which completes only when the payload has landed. A fence would
// save that round trip, but UCX's orders no active message, and may block on a peer that has
// stopped.
bool UcxLink::put(int peer, Bytes envelope, Bytes payload, size_t offset) {
  Peer& to = connected(peer);
  const RequestParams memory = session_->describe(payload);
  const bool on_gpu = to.published.on_gpu != 0 || memory.memory_type == MemoryType::kCuda;
  if (to.key == nullptr || to.failure != Status::kOk ||
      (!on_gpu && payload.size() < kSmallestRead) || offset + payload.size() > to.published.bytes) {
    return false;
  }
  PendingSend& pending = hold(to, envelope);
  const LogCapture capture;
  needs_progress_ = true;
  Started started = api_.put_nbx(to.endpoint, payload.data(), payload.size(),
                                 to.published.address + offset, to.key, &memory);
  if (status_of(started) == Status::kInProgress) {
    api_.request_free(started);  // It goes on, and the flush covers it.
    started = nullptr;
  }
  const RequestParams flush{.mask = RequestParams::kCallback | RequestParams::kArgument,
                            .on_sent = on_put_landed,
                            .argument = &pending};
  if (started == nullptr) started = api_.ep_flush_nbx(to.endpoint, &flush);
  if (started == nullptr) start_send(pending, {}, false);
  if (status_of(started) < Status::kOk) finish(pending, status_of(started));
  return true;
}

void UcxLink::post_send(int peer, Bytes envelope, Bytes payload, bool to_gpu) {
  start_send(hold(connected(peer), envelope), payload, to_gpu);
}

void UcxLink::start_send(PendingSend& pending, Bytes payload, bool to_gpu) {
  const Peer& to = *pending.peer;
  if (to.failure != Status::kOk || closing_) return finish(pending, Status::kOk);
  RequestParams params = session_->describe(payload.empty() ? Bytes() : payload);
  params.mask |= RequestParams::kCallback | RequestParams::kArgument | RequestParams::kFlags;
  params.on_sent = on_sent;
  params.argument = &pending;
  // The peer would unpack an eager message with a CUDA call, where its NIC can write it itself.
  params.flags = to_gpu && !payload.empty() ? uint32_t{RequestParams::kSendByRendezvous}
                                            : protocol(to, payload.size(), params);
  const LogCapture capture;
  const Status status =
      status_of(api_.am_send_nbx(to.endpoint, kMessageId, pending.envelope.bytes.data(),
                                 pending.envelope.size, payload.data(), payload.size(), &params));
  if (status != Status::kInProgress) finish(pending, status);
  needs_progress_ = true;
}

// Left to choose, UCX counts the cost of registering memory that is registered already.
uint32_t UcxLink::protocol(const Peer& to, size_t bytes, const RequestParams& memory) const {
  if (bytes == 0) return RequestParams::kSendEagerly;
  // An eager send would copy from the GPU with a CUDA call, where the NIC can read it itself.
  if (memory.memory_type == MemoryType::kCuda) return RequestParams::kSendByRendezvous;
  if (user_threshold_) return 0;
  // Over TCP the answer to a rendezvous queues behind the payloads that are going the other way,
  // which costs a link that is busy in both directions up to half of its rate.
  const bool read = to.transport.rdma && memory.memory != nullptr && bytes >= kSmallestRead;
  return read ? RequestParams::kSendByRendezvous : RequestParams::kSendEagerly;
}

void UcxLink::finish(PendingSend& pending, Status status) {
  if (status != Status::kOk) lose(*pending.peer, status);
  free_sends_.push_back(&pending);
}

void UcxLink::lose(Peer& peer, Status status) {
  if (peer.failure != Status::kOk) return;
  peer.failure = status;
  losses_.push_back(&peer);
}

Status UcxLink::on_arrival(void* link, const void* header, size_t header_bytes, void* data,
                           size_t bytes, const ArrivalParams* params) noexcept {
  auto& self = *static_cast<UcxLink*>(link);
  if (header_bytes > kLargestEnvelope) return Status::kOk;
  Arrival& arrival = self.arrivals_.emplace_back();
  arrival.envelope.assign({static_cast<const std::byte*>(header), header_bytes});
  if (bytes == 0) return Status::kOk;
  const bool rendezvous = (params->attributes & ArrivalParams::kRendezvous) != 0;
  arrival.payload =
      std::make_unique<HeldPayload>(*self.session_, self.needs_progress_, data, bytes, rendezvous);
  return Status::kInProgress;
}

void UcxLink::on_sent(void* request, Status status, void* pending) noexcept {
  auto& sent = *static_cast<PendingSend*>(pending);
  UcxLink& self = *sent.peer->link;
  self.api_.request_free(request);
  self.finish(sent, status);
}

void UcxLink::on_put_landed(void* request, Status status, void* pending) noexcept {
  auto& put = *static_cast<PendingSend*>(pending);
  UcxLink& self = *put.peer->link;
  self.api_.request_free(request);
  status == Status::kOk ? self.landed_puts_.push_back(&put) : self.finish(put, status);
}

void UcxLink::on_error(void* peer, Endpoint* /*endpoint*/, Status status) noexcept {
  auto& lost = *static_cast<Peer*>(peer);
  lost.link->lose(lost, status);
}

bool UcxLink::progress_worker() {
  const LogCapture capture;
  needs_progress_ = api_.worker_progress(session_->worker()) != 0;
  for (PendingSend* pending : std::exchange(landed_puts_, {})) start_send(*pending, {}, false);
  return needs_progress_;
}

bool UcxLink::progress(Listener& listener) {
  const bool moved = progress_worker() || has_events();
  moved_ = false;
  while (!arrivals_.empty()) {
    Arrival arrival = std::move(arrivals_.front());
    arrivals_.pop_front();
    listener.on_message({arrival.envelope.bytes.data(), arrival.envelope.size},
                        std::move(arrival.payload));
  }
  while (!losses_.empty()) {
    const Peer& peer = *losses_.front();
    losses_.pop_front();
    listener.on_lost(peer.rank, api_.status_string(peer.failure));
  }
  return moved;
}

void UcxLink::sleep(std::chrono::microseconds longest) {
  if (needs_progress_ && progress_worker()) moved_ = true;
  if (srd_) longest = std::min(longest, kLongestSleepOnSrd);
  sleeper_.sleep(has_events() ? 0us : longest);
}

}  // namespace

std::unique_ptr<Link> make_link(std::unique_ptr<Session> session, LinkTraits traits, bool srd) {
  return std::make_unique<UcxLink>(std::move(session), std::move(traits), srd);
}

}  // namespace ferry::net::ucx
