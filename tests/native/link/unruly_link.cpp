#include "unruly_link.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <random>
#include <shared_mutex>

namespace ferry::test {
namespace {

constexpr std::chrono::microseconds kTick{20};
constexpr size_t kPieces = 4;

// A packet, from its sending until its payload has landed.
struct Transit {
  int from;
  Packet packet;
  int delay;
  std::byte* to = nullptr;
  std::vector<size_t> pieces;  // That have yet to land.
  Payload::State state = Payload::State::kMoving;
};
using Transits = std::vector<std::shared_ptr<Transit>>;

class LatePayload final : public Payload {
 public:
  LatePayload(std::shared_ptr<Transit> transit, Transits& landing)
      : transit_(std::move(transit)), landing_(landing) {}
  ~LatePayload() override { std::erase(landing_, transit_); }

  [[nodiscard]] size_t bytes() const override { return transit_->packet.payload.size(); }
  [[nodiscard]] State state() override {
    return transit_->packet.premature ? State::kLanded : transit_->state;
  }
  void fetch(std::byte* to) override {
    transit_->to = to;
    if (!transit_->packet.premature) landing_.push_back(transit_);
  }

 private:
  std::shared_ptr<Transit> transit_;
  Transits& landing_;
};

// Counts a number that is below the highest so far. Relaxed, or it would hide races from TSan.
void count_if_late(uint64_t number, uint64_t& highest, std::atomic<int64_t>& count) {
  if (number < highest) count.fetch_add(1, std::memory_order_relaxed);
  highest = std::max(highest, number);
}

}  // namespace

uint64_t Packet::operation() const {
  if (kind() == Message::kPost || kind() == Message::kCredit) return envelope.message.epoch;
  if (kind() != Message::kChunk && kind() != Message::kDrained) return 0;
  return envelope.message.epoch / (round_epoch(1, 0) - round_epoch(0, 0));
}

std::span<std::byte> Packet::detach() {
  copy = std::make_shared<std::vector<std::byte>>(payload.begin(), payload.end());
  payload = *copy;
  return *copy;
}

// The two locks are apart so that reading a payload orders nothing after it. Only the protocol's
// own messages may tell a sender that its memory is free again, or TSan sees a race.
struct Ether::Station {
  std::mutex mutex;
  std::condition_variable news;
  Transits posted;
  bool woken = false;

  std::shared_mutex memory;
  std::atomic<bool> closed;

  void tell(std::shared_ptr<Transit> transit) {
    const std::scoped_lock lock(mutex);
    if (transit) posted.push_back(std::move(transit));
    woken = true;
    news.notify_one();
  }
};

class Ether::UnrulyLink final : public Link {
 public:
  UnrulyLink(Ether& ether, int rank)
      : ether_(ether),
        own_(ether.stations_[rank]),
        rank_(rank),
        random_(ether.seed_ * kMaxRanks + rank),
        highest_(ether.stations_.size()) {}

  ~UnrulyLink() override {
    const std::scoped_lock lock(own_.memory);
    own_.closed.store(true);
    for (const int peer : peers_) ether_.stations_[peer].tell(nullptr);
  }

  [[nodiscard]] const LinkTraits& traits() const override { return traits_; }
  bool expose(std::span<std::byte> /*memory*/, bool on_gpu) override { return !on_gpu; }
  [[nodiscard]] std::vector<std::byte> address() const override { return {std::byte(rank_)}; }
  void connect(int /*peer*/, Bytes address) override { peers_.push_back(int(address[0])); }
  [[nodiscard]] Transport transport(int /*peer*/) const override { return {"unruly"}; }

  void send(int peer, Bytes envelope, Bytes payload) override {
    Packet sent{.to = peer, .payload = payload};
    std::memcpy(&sent.envelope, envelope.data(), sizeof sent.envelope);
    for (Packet& packet : ether_.meddler_ ? ether_.meddler_(sent) : std::vector{sent}) {
      packet.stall += delay();
      Transit transit{rank_, std::move(packet), delay()};
      for (size_t piece = 0; piece < kPieces; ++piece) transit.pieces.push_back(piece);
      std::ranges::shuffle(transit.pieces, random_);
      ether_.stations_[peer].tell(std::make_shared<Transit>(std::move(transit)));
    }
  }

  bool progress(Listener& listener) override {
    const bool landed = std::erase_if(landing_, [&](auto& transit) { return land(*transit); }) > 0;
    const bool arrived = hand_over(listener);
    return report_losses(listener) || landed || arrived;
  }

  void sleep(std::chrono::microseconds longest) override {
    const bool idle = waiting_.empty() && landing_.empty();
    std::unique_lock lock(own_.mutex);
    own_.news.wait_for(lock, idle ? longest : kTick, [&] { return own_.woken; });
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

  bool hand_over(Listener& listener) {
    {
      const std::scoped_lock lock(own_.mutex);
      waiting_.insert(waiting_.end(), own_.posted.begin(), own_.posted.end());
      own_.posted.clear();
    }
    std::ranges::shuffle(waiting_, random_);
    const auto arrives = [&](const std::shared_ptr<Transit>& transit) {
      if (transit->delay-- > 0) return false;
      const Packet& packet = transit->packet;
      count_if_late(packet.envelope.number, highest_[transit->from].arrived, ether_.late_messages_);
      listener.on_message(
          std::as_bytes(std::span(&packet.envelope, 1)),
          packet.payload.empty() ? nullptr : std::make_unique<LatePayload>(transit, landing_));
      return true;
    };
    return std::erase_if(waiting_, arrives) > 0;
  }

  // Returns whether it is over.
  bool land(Transit& transit) {
    Packet& packet = transit.packet;
    if ((packet.until && !packet.until()) || packet.stall-- > 0) return false;
    Station& sender = ether_.stations_[transit.from];
    const std::shared_lock lock(sender.memory);
    if (sender.closed.load()) {
      transit.state = Payload::State::kFailed;
      return true;
    }
    for (size_t count = 1 + random_() % transit.pieces.size(); count > 0; --count) {
      const size_t begin = packet.payload.size() * transit.pieces.back() / kPieces;
      const size_t end = packet.payload.size() * (transit.pieces.back() + 1) / kPieces;
      std::memcpy(transit.to + begin, packet.payload.data() + begin, end - begin);
      transit.pieces.pop_back();
    }
    if (!transit.pieces.empty()) return false;
    count_if_late(packet.envelope.number, highest_[transit.from].landed, ether_.late_payloads_);
    transit.state = Payload::State::kLanded;
    return true;
  }

  // What a peer sent before it left is dropped, unless it has arrived.
  bool report_losses(Listener& listener) {
    const auto lost = [&](int peer) {
      if (!ether_.stations_[peer].closed.load()) return false;
      const auto its = [&](const auto& transit) { return transit->from == peer; };
      std::erase_if(waiting_, its);
      listener.on_lost(peer, "its link has closed");
      const std::scoped_lock lock(own_.mutex);
      std::erase_if(own_.posted, its);
      return true;
    };
    return std::erase_if(peers_, lost) > 0;
  }

  Ether& ether_;
  Station& own_;
  int rank_;
  LinkTraits traits_{.library = "the unruly link"};
  std::mt19937 random_;
  std::vector<int> peers_;
  Transits waiting_;
  Transits landing_;
  std::vector<Highest> highest_;  // By sender.
};

Ether::Ether(int ranks, uint32_t seed, Meddler meddler)
    : stations_(ranks), seed_(seed), meddler_(std::move(meddler)) {}

Ether::~Ether() = default;

std::unique_ptr<Link> Ether::open(int rank) { return std::make_unique<UnrulyLink>(*this, rank); }

}  // namespace ferry::test
