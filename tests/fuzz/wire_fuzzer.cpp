// Feeds OrderedLink and Inbox with whatever a link might bring, and meanwhile sends to the
// neighbours' boxes. scripts/fuzz builds and runs it.
//
// All the memory that they know of is poisoned, but for one neighbour's parts while that
// neighbour's message is being handled. So ASan reports any read or write outside those.
#include <cstdio>
#include <cstring>

#include "../native/link/scripted_link.h"
#include "engine/proxy/inbox.h"

// NOLINTBEGIN(bugprone-reserved-identifier): ASan's names. Not every compiler has their header.
extern "C" void __asan_poison_memory_region(const volatile void* address, size_t bytes);
extern "C" void __asan_unpoison_memory_region(const volatile void* address, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier)

namespace ferry::test {
namespace {

constexpr Nonce kGroup{0x1122334455667788, 0x99aabbccddeeff00};
constexpr int kRanks = 6;
constexpr int kOwnRank = 2;
constexpr std::array kNeighbours{1, 3, 4};
constexpr int kCount = kNeighbours.size();
constexpr int kBuffers = 2;
constexpr int64_t kPost = NetPost::bytes(0);
constexpr int64_t kBox = kPost + 512;

void ensure(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "broken rule: %s\n", rule);
  std::abort();
}

// Reads the fuzzer's bytes, and zeros after their end.
class Script {
 public:
  explicit Script(Bytes bytes) : bytes_(bytes) {}

  [[nodiscard]] bool over() const { return bytes_.empty(); }
  template <class T>
  T next() {
    T value{};
    const size_t count = std::min(sizeof value, bytes_.size());
    std::copy_n(bytes_.begin(), count, reinterpret_cast<std::byte*>(&value));
    bytes_ = bytes_.subspan(count);
    return value;
  }
  size_t below(size_t limit) { return next<uint8_t>() % limit; }

  // Mostly within two of a bound, since that is where a check would be wrong.
  uint64_t near(std::initializer_list<uint64_t> bounds) {
    static constexpr std::array<uint64_t, 8> kOffsets{0, 0, 0, 0, 1, 2, ~0UL, ~1UL};
    const size_t choice = below(256);
    if (choice == 255) return next<uint64_t>();
    return bounds.begin()[choice / kOffsets.size() % bounds.size()] +
           kOffsets[choice % kOffsets.size()];
  }

 private:
  Bytes bytes_;
};

// A rank's memory, between two messages.
class Memory {
 public:
  Memory() { poison(); }

  const std::shared_ptr<Segment> proxy_memory =
      allocate_host_segment(ProxyMemory{{}, kCount, kBuffers}.bytes());
  // The inbox, with as much again on either side.
  const std::shared_ptr<Segment> inbox_outbox = allocate_host_segment(3 * kBox * kBuffers * kCount);
  const std::shared_ptr<Segment> status_segment =
      allocate_host_segment(StatusPage::segment_bytes(kRanks));
  const NetMemory net{.proxy_memory = {proxy_memory->data(), kCount, kBuffers},
                      .inbox = inbox_outbox->data() + kBox * kBuffers * kCount,
                      .box_bytes = kBox};

  template <class Work>
  void with_access_to(int neighbour, Work work) const {
    for_parts_of(neighbour, __asan_unpoison_memory_region);
    const auto again = [&](const Memory*) { for_parts_of(neighbour, __asan_poison_memory_region); };
    const std::unique_ptr<const Memory, decltype(again)> guard(this, again);
    work();
  }
  void clear() const {
    for (int neighbour = 0; neighbour < kCount; ++neighbour) {
      with_access_to(neighbour, [&] {
        for_parts_of(neighbour, [](void* part, size_t bytes) { std::memset(part, 0, bytes); });
      });
    }
  }

 private:
  template <class Visit>
  void for_parts_of(int neighbour, Visit visit) const {
    visit(&net.proxy_memory.halt_notice(neighbour), sizeof(HaltNotice));
    visit(&StatusPage::of(kNeighbours.at(neighbour), *status_segment), sizeof(StatusPage));
    visit(&StatusPage::of(kOwnRank, *status_segment).lost,
          sizeof(LostRanks));  // Any neighbour may add to it.
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      visit(&net.proxy_memory.net_mailbox(buffer, neighbour), sizeof(NetMailbox));
      visit(net.box(net.inbox, buffer, neighbour), kBox);
    }
  }
  void poison() const {
    for (const auto& segment : {proxy_memory, inbox_outbox, status_segment}) {
      __asan_poison_memory_region(segment->data(), segment->bytes());
    }
  }
};

// An inbox in host memory has no business with the device.
class NoDevice final : public Device {
  [[noreturn]] static void unused() { std::abort(); }
  [[nodiscard]] const DeviceTraits& traits() const override { unused(); }
  std::shared_ptr<Segment> reserve(int64_t) override { unused(); }
  void enable_access(const Segment&, Segment::Range) override { unused(); }
  std::shared_ptr<Segment> allocate_pinned(int64_t) override { unused(); }
  void zero(void*, size_t) override { unused(); }
  void write(void*, const void*, size_t) override { unused(); }
  void read(void*, const void*, size_t) override { unused(); }
  [[nodiscard]] ferry_stream own_stream() const override { unused(); }
  void synchronize_all() override { unused(); }
  std::unique_ptr<Event> make_event() override { unused(); }
  [[nodiscard]] uint64_t capture(ferry_stream) override { unused(); }
  std::weak_ptr<void> graph_lifetime(ferry_stream) override { unused(); }
};

// Plays the link, and stands between OrderedLink and Inbox.
class Session final : OrderedLink::Receiver {
 public:
  Session(const Memory& memory, Device& device)
      : memory_(memory), inbox_(memory.net, ordered_link_, *memory.status_segment, device, false) {}

  void play(Script script) {
    while (!script.over()) {
      const size_t action = script.below(32);
      if (action < 16) {
        arrive(script);
      } else if (action < 23) {
        send(script);
      } else if (action < 31) {
        finish_transfer(script.below(256), /*fails=*/action == 30);
      } else {
        link_.lose(static_cast<int>(script.below(kRanks + 2)) - 1);
      }
      if (action % 4 != 3) ordered_link_.progress(*this);
    }
  }

 private:
  struct Transfer {
    int neighbour;  // It is -1 unless the envelope is from a neighbour in this group.
    std::shared_ptr<ScriptedPayload> payload;
  };
  struct Sent {
    uint64_t number;
    size_t begin;
    size_t end;
  };
  // What this rank has sent to a neighbour's boxes, and what the two have told each other of it.
  struct Ledger {
    std::vector<Sent> unconfirmed;
    uint64_t delivered = 0;  // How many of the neighbour's messages this rank has delivered.
  };

  void send(Script& script) {
    static constexpr std::array<std::byte, kBox> kPayload{};
    static constexpr std::array kKinds{Message::kPost, Message::kRows, Message::kChunk};
    const auto neighbour = static_cast<int>(script.below(kCount));
    const Message message{kKinds.at(script.below(kKinds.size()))};
    const size_t begin = script.near({0, kPost, kBox, kBox + kPost}) % (kBuffers * kBox);
    const size_t bytes = 1 + (script.near({kPost, kBox - kPost, kBox}) - 1) % kBox;
    link_.sent.clear();
    ordered_link_.send_to_box(neighbour, message, Bytes(kPayload).first(bytes), begin);
    ensure(link_.sent.size() == (lost_.at(neighbour) ? 0 : 1), "a message is sent once");
    if (link_.sent.empty()) return;

    const ScriptedLink::Sent& sent = link_.sent.back();
    const Envelope envelope = decoded(sent.envelope);
    Ledger& ledger = ledgers_.at(neighbour);
    const bool clear = std::ranges::all_of(ledger.unconfirmed, [&](const Sent& earlier) {
      return earlier.end <= begin || earlier.begin >= begin + bytes;
    });
    ensure(clear || !sent.put_at, "no put lands on an unconfirmed payload");
    const bool may_put = clear && message.kind != Message::kChunk && link_.keys.contains(sent.peer);
    ensure(sent.put_at.has_value() == may_put, "what may be put is, and nothing else");
    ensure(sent.put_at.value_or(begin) == begin && envelope.put_bytes == (may_put ? bytes : 0),
           "an envelope describes its put");
    ensure(envelope.delivered == ledger.delivered, "just what was delivered is acknowledged");
    ledger.unconfirmed.push_back({envelope.number, begin, begin + bytes});
  }

  // Has the link report the envelope, which confirms payloads unless it is refused.
  void take_in(Bytes encoded) {
    const int64_t refused = ordered_link_.refused();
    ordered_link_.progress(*this);
    if (ordered_link_.refused() != refused) return;
    const int neighbour = sender_of(encoded);
    ensure(neighbour >= 0, "a stranger is refused");
    std::erase_if(ledgers_.at(neighbour).unconfirmed,
                  [&](const Sent& sent) { return sent.number < decoded(encoded).delivered; });
  }

  // Most envelopes are sound and in order, or nothing would get past the first check.
  void arrive(Script& script) {
    const size_t from = script.below(kCount);
    Envelope envelope{kProtocolVersion, kNeighbours.at(from), kGroup,
                      script.near({sent_.at(from)})};
    if (envelope.number == sent_.at(from)) ++sent_.at(from);
    const auto own = static_cast<uint64_t>(ordered_link_.messages_sent(static_cast<int>(from)));
    envelope.delivered = script.near({0, own / 2, own});
    // In a post, the offset is a credit.
    envelope.message = {static_cast<Message::Kind>(script.below(16)),
                        static_cast<uint16_t>(script.near({0, kBuffers - 1})),
                        static_cast<uint16_t>(script.near({0, kMaxChunks - 1})),
                        script.near({1, 4, StatusPage::kErrorTexts, kMaxRanks, UINT64_MAX}),
                        static_cast<int64_t>(script.near({0, kPost, kBox / 2, kBox, INT64_MAX}))};
    const size_t bytes = script.near({0, kPost, kBox - kPost, kBox, Link::kLargestKey,
                                      sizeof(Fault), sizeof(ErrorText), sizeof(BarrierValue)});
    if (script.below(4) == 3) envelope.put_bytes = script.near({0, kPost, kBox - kPost, kBox});

    std::vector<std::byte> encoded(sizeof envelope);
    std::memcpy(encoded.data(), &envelope, sizeof envelope);
    const size_t damage = script.below(16);
    if (damage == 14) encoded[script.below(encoded.size())] ^= script.next<std::byte>();
    if (damage == 15) encoded.resize(script.below(Link::kLargestEnvelope + 1));
    const auto payload = bytes > 0 || damage == 13
                             ? std::make_shared<ScriptedPayload>(ScriptedPayload{bytes})
                             : nullptr;
    link_.arrive(encoded, payload);
    if (payload) transfers_.push_back({sender_of(encoded), payload});
    take_in(encoded);
  }

  static Envelope decoded(Bytes encoded) {
    Envelope envelope{};
    if (encoded.size() == sizeof envelope) std::memcpy(&envelope, encoded.data(), sizeof envelope);
    return envelope;
  }
  static int sender_of(Bytes encoded) {
    const Envelope envelope = decoded(encoded);
    const auto* found = std::ranges::find(kNeighbours, envelope.source);
    const bool ours = envelope.version == kProtocolVersion && envelope.group == kGroup;
    return ours && found != kNeighbours.end() ? static_cast<int>(found - kNeighbours.begin()) : -1;
  }

  // Ends one of the transfers that are under way.
  void finish_transfer(size_t choice, bool fails) {
    std::erase_if(transfers_, [](const Transfer& transfer) {
      ensure(transfer.neighbour >= 0 || !transfer.payload->fetched, "a stranger's payload is left");
      return transfer.payload->destroyed;
    });
    std::vector<Transfer> moving = transfers_;
    std::erase_if(moving, [](const Transfer& transfer) { return !transfer.payload->moving(); });
    if (moving.empty()) return;
    const Transfer& chosen = moving[choice % moving.size()];
    ScriptedPayload& payload = *chosen.payload;
    for (const Transfer& transfer : moving) {
      const ScriptedPayload& other = *transfer.payload;
      const bool apart =
          payload.to >= other.to + other.bytes || other.to >= payload.to + payload.bytes;
      ensure(&other == &payload || apart, "no two payloads land in one place at once");
    }
    memory_.with_access_to(chosen.neighbour, [&] { payload.land(static_cast<std::byte>(choice)); });
    if (fails) payload.state = Payload::State::kFailed;
  }

  // ASan cannot tell one of a neighbour's parts from the next, so their bounds are checked here.
  std::byte* destination(int neighbour, const Message& message, size_t bytes) override {
    std::byte* to = nullptr;
    memory_.with_access_to(neighbour, [&] { to = inbox_.destination(neighbour, message, bytes); });
    const auto lies_in = [&](const void* part, size_t room) {
      const uintptr_t offset = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(part);
      return offset <= room && bytes <= room - offset;
    };
    const NetMemory& net = memory_.net;
    ensure(message.buffer < kBuffers, "the buffer exists");
    const std::byte* box = net.box(net.inbox, message.buffer, neighbour);
    if (message.kind == Message::kChunk || message.kind == Message::kRows) {
      ensure(lies_in(box + kPost, kBox - kPost), "rows land in their box, after its post");
    } else if (message.kind == Message::kPost) {
      ensure(to == box && bytes >= kPost && bytes <= kBox, "a whole post starts its box");
    } else if (message.kind == Message::kHello) {
      ensure(bytes <= Link::kLargestKey, "a key fits");
    } else {
      ensure(bytes <= (message.kind == Message::kHalted    ? sizeof(Fault)
                       : message.kind == Message::kBarrier ? sizeof(BarrierValue)
                                                           : sizeof(ErrorText)),
             "a payload for the host fits");
    }
    return to;
  }

  void deliver(int neighbour, const Message& message, size_t bytes) override {
    ensure(!lost_.at(neighbour), "nothing is delivered after a loss");
    memory_.with_access_to(neighbour, [&] {
      const auto mailbox = [&](int buffer) -> const NetMailbox& {
        return memory_.net.proxy_memory.net_mailbox(buffer, neighbour);
      };
      const auto epochs = [&] {
        const NetMailbox& own = mailbox(message.buffer);
        return std::array{mailbox(0).credit, mailbox(1).credit, own.posted,
                          own.filled[message.stage].epoch, own.drained[message.stage]};
      };
      const auto before = epochs();
      inbox_.deliver(neighbour, message, bytes);
      ensure(std::ranges::equal(before, epochs(), std::less_equal()), "no epoch falls");
      for (int buffer = 0; buffer < kBuffers && message.kind == Message::kPost; ++buffer) {
        const uint64_t credit = message.offset % kBuffers == buffer ? message.offset : 0;
        ensure(mailbox(buffer).credit == std::max(before.at(buffer), credit),
               "a post's credit frees that operation's buffer, and no other");
      }
    });
    ++ledgers_.at(neighbour).delivered;
  }

  void on_lost(int neighbour, const std::string& why) override {
    ensure(!std::exchange(lost_.at(neighbour), true), "a neighbour is lost once");
    memory_.with_access_to(neighbour, [&] { inbox_.on_lost(neighbour, why); });
  }

  const Memory& memory_;
  ScriptedLink link_;
  OrderedLink ordered_link_{link_, kGroup, kOwnRank, {kNeighbours.begin(), kNeighbours.end()}};
  Inbox inbox_;
  std::array<uint64_t, kCount> sent_{};
  std::array<bool, kCount> lost_{};
  std::array<Ledger, kCount> ledgers_;
  std::vector<Transfer> transfers_;
};

}  // namespace
}  // namespace ferry::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const ferry::test::Memory memory;
  static ferry::test::NoDevice device;
  memory.clear();
  ferry::test::Session(memory, device)
      .play(ferry::test::Script(std::as_bytes(std::span(data, size))));
  return 0;
}
