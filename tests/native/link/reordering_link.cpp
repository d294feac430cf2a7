// Implements the reordering link, with a Port for each rank through which packets pass.
#include "reordering_link.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <random>
#include <shared_mutex>

#include "core/error.h"

namespace ferry::test {
namespace {

constexpr std::chrono::microseconds kTick{20};
constexpr size_t kPieces = 4;

// A packet, from its sending until its payload has landed.
struct Transfer {
  int from;
  Packet packet;
  int delay;
  std::byte* to = nullptr;
  std::vector<size_t> pieces;  // The pieces that have yet to land.
  Payload::State state = Payload::State::kMoving;
};
using Transfers = std::vector<std::shared_ptr<Transfer>>;

class LatePayload final : public Payload {
 public:
  LatePayload(std::shared_ptr<Transfer> transfer, Transfers& landing)
      : transfer_(std::move(transfer)), landing_(landing) {}
  ~LatePayload() override { std::erase(landing_, transfer_); }

  [[nodiscard]] size_t bytes() const override { return transfer_->packet.payload.size(); }
  [[nodiscard]] State state() override { return transfer_->state; }
  void fetch(std::byte* to) override {
    transfer_->to = to;
    landing_.push_back(transfer_);
  }

 private:
  std::shared_ptr<Transfer> transfer_;
  Transfers& landing_;
};

// Counts a number that is below the highest so far. Relaxed, or it would hide races from TSan.
void count_if_late(uint64_t number, uint64_t& highest, std::atomic<int64_t>& count) {
  if (number < highest) count.fetch_add(1, std::memory_order_relaxed);
  highest = std::max(highest, number);
}

}  // namespace

uint64_t Packet::operation() const {
  if (kind() == Message::kPost || kind() == Message::kCredit) return envelope.message.epoch;
  if (kind() != Message::kChunk && kind() != Message::kRows && kind() != Message::kDrained)
    return 0;
  return envelope.message.epoch / (round_epoch(1, 0) - round_epoch(0, 0));
}

std::span<std::byte> Packet::detach() {
  copy = std::make_shared<std::vector<std::byte>>(payload.begin(), payload.end());
  payload = *copy;
  return *copy;
}

// The two locks are apart so that reading a payload orders nothing after it. Only the protocol's
// own messages may tell a sender that its memory is free again, or TSan sees a race.
struct Fabric::Port {
  std::mutex mutex;
  std::condition_variable changed;
  Transfers posted;
  bool woken = false;

  std::shared_mutex memory;
  std::atomic<bool> closed;

  void tell(std::shared_ptr<Transfer> transfer) {
    const std::scoped_lock lock(mutex);
    if (transfer) posted.push_back(std::move(transfer));
    woken = true;
    changed.notify_one();
  }
};

class Fabric::ReorderingLink final : public Link {
 public:
  ReorderingLink(Fabric& fabric, int rank)
      : fabric_(fabric),
        own_(fabric.ports_[rank]),
        rank_(rank),
        random_(fabric.seed_ * kMaxRanks + rank),
        highest_(fabric.ports_.size()),
        published_(fabric.ports_.size()),
        attached_(fabric.ports_.size()) {}

  ~ReorderingLink() override {
    const std::scoped_lock lock(own_.memory);
    own_.closed.store(true);
    for (const int peer : peers_) fabric_.ports_[peer].tell(nullptr);
  }

  [[nodiscard]] const LinkTraits& traits() const override { return traits_; }
  bool register_memory(std::span<std::byte> /*memory*/, bool on_gpu) override { return !on_gpu; }
  [[nodiscard]] std::vector<std::byte> address() const override { return {std::byte(rank_)}; }
  void connect(int /*peer*/, Bytes address) override { peers_.push_back(int(address[0])); }
  [[nodiscard]] Transport transport(int /*peer*/) const override { return {"reordering"}; }

  void send(int peer, Bytes envelope, Bytes payload) override {
    launch({.to = peer, .payload = payload}, envelope);
  }

  // A key is just the size of the memory, since the receiver's own thread lands a put.
  std::vector<std::byte> publish(int peer, std::span<std::byte> memory) override {
    if (!fabric_.puts_) return {};
    published_[peer] = memory.data();
    const size_t bytes = memory.size();
    const Bytes key = std::as_bytes(std::span(&bytes, 1));
    return {key.begin(), key.end()};
  }
  void attach(int peer, Bytes key) override {
    require(key.size() == sizeof(size_t), "its key makes no sense");
    std::memcpy(&attached_[peer], key.data(), key.size());
  }
  bool put(int peer, Bytes envelope, Bytes payload, size_t offset) override {
    if (attached_[peer] == 0) return false;
    require(offset + payload.size() <= attached_[peer], "a put is outside the published memory");
    launch({.to = peer, .payload = payload, .put_at = offset}, envelope);
    return true;
  }

  bool progress(Listener& listener) override {
    const bool landed =
        std::erase_if(landing_, [&](auto& transfer) { return land(*transfer); }) > 0;
    const bool arrived = hand_over(listener);
    return report_losses(listener) || landed || arrived;
  }

  void sleep(std::chrono::microseconds longest) override {
    const bool idle = waiting_.empty() && landing_.empty();
    std::unique_lock lock(own_.mutex);
    own_.changed.wait_for(lock, idle ? longest : kTick, [&] { return own_.woken; });
    own_.woken = false;
  }
  void wake() override { own_.tell(nullptr); }

 private:
  struct Highest {
    uint64_t arrived = 0;
    uint64_t landed = 0;
  };

  // Mostly short, and now and then long enough for a ring's worth of chunks to overtake.
  int delay() { return static_cast<int>(random_() % (random_() % 16 == 0 ? 24 : 3)); }

  void launch(Packet sent, Bytes envelope) {
    std::memcpy(&sent.envelope, envelope.data(), sizeof sent.envelope);
    for (Packet& packet : fabric_.interceptor_ ? fabric_.interceptor_(sent) : std::vector{sent}) {
      packet.stall += delay();
      Transfer transfer{rank_, std::move(packet), delay()};
      for (size_t piece = 0; piece < kPieces; ++piece) transfer.pieces.push_back(piece);
      std::ranges::shuffle(transfer.pieces, random_);
      fabric_.ports_[sent.to].tell(std::make_shared<Transfer>(std::move(transfer)));
    }
  }

  bool hand_over(Listener& listener) {
    {
      const std::scoped_lock lock(own_.mutex);
      waiting_.insert(waiting_.end(), own_.posted.begin(), own_.posted.end());
      own_.posted.clear();
    }
    std::ranges::shuffle(waiting_, random_);
    const auto arrives = [&](const std::shared_ptr<Transfer>& transfer) {
      const Packet& packet = transfer->packet;
      if (packet.put_at && !land_put(*transfer)) return false;
      if (transfer->delay-- > 0) return false;
      count_if_late(packet.envelope.number, highest_[transfer->from].arrived,
                    fabric_.late_messages_);
      const bool to_fetch = !packet.put_at && !packet.payload.empty();
      listener.on_message(std::as_bytes(std::span(&packet.envelope, 1)),
                          to_fetch ? std::make_unique<LatePayload>(transfer, landing_) : nullptr);
      return true;
    };
    return std::erase_if(waiting_, arrives) > 0;
  }

  // Returns whether all of it has landed, so that its envelope may follow.
  bool land_put(Transfer& transfer) {
    transfer.to = published_[transfer.from] + transfer.packet.put_at.value_or(0);
    if (transfer.state == Payload::State::kMoving) land(transfer);
    return transfer.state == Payload::State::kLanded;
  }

  // Lands some of a payload's pieces, and returns whether the transfer is over.
  bool land(Transfer& transfer) {
    Packet& packet = transfer.packet;
    if ((packet.until && !packet.until()) || packet.stall-- > 0) return false;
    Port& sender = fabric_.ports_[transfer.from];
    const std::shared_lock lock(sender.memory);
    if (sender.closed.load()) {
      transfer.state = Payload::State::kFailed;
      return true;
    }
    const size_t bytes = std::min(packet.payload.size(), packet.cut_at);
    for (size_t count = 1 + random_() % transfer.pieces.size(); count > 0; --count) {
      const size_t begin = bytes * transfer.pieces.back() / kPieces;
      const size_t end = bytes * (transfer.pieces.back() + 1) / kPieces;
      std::memcpy(transfer.to + begin, packet.payload.data() + begin, end - begin);
      transfer.pieces.pop_back();
    }
    if (!transfer.pieces.empty()) return false;
    count_if_late(packet.envelope.number, highest_[transfer.from].landed, fabric_.late_payloads_);
    transfer.state = Payload::State::kLanded;
    return true;
  }

  // What a peer sent before it left is dropped, unless it has arrived.
  bool report_losses(Listener& listener) {
    const auto lost = [&](int peer) {
      if (!fabric_.ports_[peer].closed.load()) return false;
      const auto its = [&](const auto& transfer) { return transfer->from == peer; };
      std::erase_if(waiting_, its);
      listener.on_lost(peer, "its link has closed");
      const std::scoped_lock lock(own_.mutex);
      std::erase_if(own_.posted, its);
      return true;
    };
    return std::erase_if(peers_, lost) > 0;
  }

  Fabric& fabric_;
  Port& own_;
  int rank_;
  LinkTraits traits_{.library = "the reordering link"};
  std::mt19937 random_;
  std::vector<int> peers_;
  Transfers waiting_;
  Transfers landing_;
  // These three are by peer.
  std::vector<Highest> highest_;
  std::vector<std::byte*> published_;
  std::vector<size_t> attached_;  // How many bytes it has published.
};

Fabric::Fabric(int ranks, uint32_t seed, bool puts, Interceptor interceptor)
    : ports_(ranks), seed_(seed), puts_(puts), interceptor_(std::move(interceptor)) {}

Fabric::~Fabric() = default;

std::unique_ptr<Link> Fabric::open(int rank) {
  return std::make_unique<ReorderingLink>(*this, rank);
}

}  // namespace ferry::test
