// OrderedLink and Inbox, one message at a time.
#include <gtest/gtest.h>

#include <cstring>

#include "cpu/device.h"
#include "engine/proxy/inbox.h"
#include "scripted_link.h"

namespace ferry::test {
namespace {

constexpr Nonce kGroup{11, 22};
constexpr int kOwnRank = 4;
constexpr int kFirst = 2;  // The ranks of the two neighbours.
constexpr int kSecond = 7;
constexpr int kBuffers = 2;
constexpr int64_t kStart = NetPost::bytes(0);  // The first place in a box that is not the post's.
constexpr int64_t kRing = 1024;
constexpr int64_t kBox = kStart + kRing;

class OrderedLinkTest : public testing::Test {
 protected:
  static Envelope envelope(uint64_t number, const Message& message, int source = kFirst) {
    return {kProtocolVersion, source, kGroup, number, 0, message};
  }
  // The envelope of a chunk whose epoch is one more than its number. `offset` counts from kStart.
  static Envelope chunk(uint64_t number, int stage, int64_t offset, int source = kFirst) {
    const auto place = static_cast<uint16_t>(stage);
    return envelope(number, {Message::kChunk, 0, place, number + 1, kStart + offset}, source);
  }
  static Envelope put(uint64_t number, const Message& message, uint64_t bytes) {
    Envelope announced = envelope(number, message);
    announced.put_bytes = bytes;
    return announced;
  }

  std::shared_ptr<ScriptedPayload> arrive(const Envelope& envelope, size_t bytes,
                                          size_t envelope_bytes = sizeof(Envelope)) {
    std::array<std::byte, Link::kLargestEnvelope> padded{};
    std::memcpy(padded.data(), &envelope, sizeof envelope);
    auto payload = bytes > 0 ? std::make_shared<ScriptedPayload>(ScriptedPayload{bytes}) : nullptr;
    link.arrive(Bytes(padded).first(envelope_bytes), payload);
    ordered_link.progress(inbox);
    return payload;
  }
  void land(ScriptedPayload& payload, int filling = 1) {
    ASSERT_TRUE(payload.moving());
    payload.land(std::byte(filling));
    ordered_link.progress(inbox);
  }

  // The first neighbour greets this rank with a key.
  void offer_puts() { land(*arrive(envelope(next++, {Message::kHello}), 8)); }
  // The first neighbour says how many of this rank's messages it has delivered.
  void acknowledge(uint64_t delivered, const Nonce& group = kGroup) {
    Envelope heartbeat = envelope(next, {Message::kHeartbeat});
    heartbeat.delivered = delivered;
    heartbeat.group = group;
    arrive(heartbeat, 0);
    if (group == kGroup) ++next;
  }
  [[nodiscard]] Envelope last_sent() const {
    Envelope sent{};
    std::memcpy(&sent, link.sent.back().envelope.data(), sizeof sent);
    return sent;
  }
  // Sends a payload to a neighbour's boxes, and returns whether it was put.
  bool is_put(Message::Kind kind, size_t offset, size_t bytes, int neighbour = 0) {
    ordered_link.send_to_box(neighbour, {kind}, {boxes->data(), bytes}, offset);
    const std::optional<size_t> put_at = link.sent.back().put_at;
    EXPECT_EQ(put_at.value_or(offset), offset);
    EXPECT_EQ(last_sent().put_bytes, put_at ? bytes : 0);
    return put_at.has_value();
  }

  [[nodiscard]] NetMailbox& mailbox(int buffer) const {
    return net.proxy_memory.net_mailbox(buffer, 0);
  }
  [[nodiscard]] uint64_t filled(int stage, int neighbour = 0) const {
    return net.proxy_memory.net_mailbox(0, neighbour).filled[stage].epoch;
  }
  [[nodiscard]] bool lost(int neighbour) const {
    return StatusPage::of(kOwnRank, *status_segment).lost.has(ordered_link.rank_of(neighbour));
  }

  // A stray chunk arrives just ahead of the true one, whose number it has.
  void expect_refused(const Envelope& stray, size_t envelope_bytes = sizeof(Envelope)) {
    const int64_t refused = ordered_link.refused();
    const auto payload = arrive(stray, 64, envelope_bytes);
    EXPECT_EQ(ordered_link.refused(), refused + 1);
    EXPECT_TRUE(payload->destroyed && !payload->fetched);
    EXPECT_EQ(filled(0), next);
    land(*arrive(chunk(next, 0, 0), 64));
    EXPECT_EQ(filled(0), ++next);
    EXPECT_FALSE(lost(0) || lost(1));
    EXPECT_TRUE(link.sent.empty());
  }
  template <class Change>
  void expect_refused_with(Change change) {
    Envelope stray = chunk(next, 0, 0);
    change(stray);
    expect_refused(stray);
  }

  cpu::HostDevice device;
  std::shared_ptr<Segment> proxy_memory =
      device.allocate_pinned(ProxyMemory{nullptr, 2, kBuffers}.bytes());
  std::shared_ptr<Segment> boxes = device.allocate_pinned(2 * kBuffers * kBox);
  std::shared_ptr<Segment> status_segment = device.allocate_pinned(StatusPage::segment_bytes(8));
  NetMemory net{.proxy_memory = {proxy_memory->data(), 2, kBuffers},
                .inbox = boxes->data(),
                .box_bytes = kBox};
  ScriptedLink link;
  OrderedLink ordered_link{link, kGroup, kOwnRank, {kFirst, kSecond}};
  Inbox inbox{net, ordered_link, *status_segment, device, /*on_gpu=*/false};
  uint64_t next = 0;
};

TEST_F(OrderedLinkTest, TellsTheLinkWhichPayloadsLandOnAGpu) {
  arrive(envelope(0, {.kind = Message::kHello, .epoch = 1}), 0);
  arrive(envelope(0, {Message::kHello}, kSecond), 0);
  const auto lands_on_gpu = [&](int neighbour, Message::Kind kind) {
    ordered_link.send_to_box(neighbour, {kind}, {boxes->data(), 64}, 0);
    return link.sent.back().to_gpu;
  };
  EXPECT_TRUE(lands_on_gpu(0, Message::kChunk));
  EXPECT_TRUE(lands_on_gpu(0, Message::kPost));
  EXPECT_FALSE(lands_on_gpu(1, Message::kChunk));
  ordered_link.send(0, {Message::kHalted}, {boxes->data(), sizeof(Fault)});
  EXPECT_FALSE(link.sent.back().to_gpu);
}

TEST_F(OrderedLinkTest, EachNeighboursMessagesAreNumberedApart) {
  for (const int neighbour : {0, 1, 0}) ordered_link.send(neighbour, {Message::kCredit});
  std::string sent;
  for (const auto& [peer, bytes, to_gpu, put_at] : link.sent) {
    Envelope envelope{};
    ASSERT_EQ(bytes.size(), sizeof envelope);
    std::memcpy(&envelope, bytes.data(), sizeof envelope);
    EXPECT_TRUE(envelope.version == kProtocolVersion && envelope.group == kGroup);
    sent += text(envelope.source, ">", peer, "#", envelope.number, " ");
  }
  EXPECT_EQ(sent, "4>2#0 4>7#0 4>2#1 ");
}

TEST_F(OrderedLinkTest, AMessageWaitsForEarlierOnesToArriveAndToLand) {
  const auto third = arrive(chunk(2, 2, 128), 64);
  const auto first = arrive(chunk(0, 0, 0), 64);
  EXPECT_FALSE(third->fetched);
  const auto second = arrive(chunk(1, 1, 64), 64);
  land(*third);
  land(*second);
  EXPECT_EQ(filled(0) + filled(1) + filled(2), 0U);
  land(*first);
  EXPECT_EQ(text(filled(0), filled(1), filled(2)), "123");
}

TEST_F(OrderedLinkTest, ASignalWaitsForTheDataBeforeIt) {
  const auto data = arrive(chunk(0, 0, 0), 64);
  arrive(envelope(1, {Message::kCredit, 0, 0, 5}), 0);
  EXPECT_EQ(net.proxy_memory.net_mailbox(0, 0).credit, 0U);
  land(*data);
  EXPECT_EQ(net.proxy_memory.net_mailbox(0, 0).credit, 5U);
}

TEST_F(OrderedLinkTest, OneNeighbourDoesNotWaitForAnother) {
  const auto slow = arrive(chunk(0, 0, 0), 64);
  const auto quick = arrive(chunk(0, 0, 0, kSecond), 64);
  land(*quick);
  EXPECT_EQ(text(filled(0, 0), filled(0, 1)), "01");
  EXPECT_EQ(quick->to, slow->to + kBuffers * kBox);
}

TEST_F(OrderedLinkTest, PayloadsThatShareAByteLandOneAfterTheOther) {
  const auto old = arrive(chunk(0, 0, 100), 100);
  const auto below = arrive(chunk(1, 1, 0), 100);
  const auto above = arrive(chunk(2, 2, 200), 100);
  const auto overlapping = arrive(chunk(3, 3, 199), 1);
  land(*below);
  land(*above);
  EXPECT_FALSE(overlapping->fetched);
  land(*old, 1);
  land(*overlapping, 2);
  EXPECT_EQ(boxes->data()[kStart + 198], std::byte{1});
  EXPECT_EQ(boxes->data()[kStart + 199], std::byte{2});
}

TEST_F(OrderedLinkTest, AnEpochNeverFalls) {
  for (const uint64_t epoch : {7, 3}) {
    arrive(envelope(next++, {Message::kCredit, 0, 0, epoch}), 0);
    arrive(envelope(next++, {Message::kDrained, 0, 1, epoch}), 0);
    EXPECT_EQ(net.proxy_memory.net_mailbox(0, 0).credit, 7U);
    EXPECT_EQ(net.proxy_memory.net_mailbox(0, 0).drained[1], 7U);
  }
}

TEST_F(OrderedLinkTest, APostBringsTheCreditOfAnotherBufferOnceItHasLanded) {
  const auto post = arrive(envelope(0, {Message::kPost, 0, 0, 6, /*offset=*/5}), kBox);
  EXPECT_EQ(post->to, boxes->data());
  EXPECT_EQ(text(mailbox(0).posted, mailbox(0).credit, mailbox(1).credit), "000");
  land(*post);
  EXPECT_EQ(text(mailbox(0).posted, mailbox(0).credit, mailbox(1).credit), "605");
}

TEST_F(OrderedLinkTest, AGreetingHandsItsKeyToTheLinkOnlyOnce) {
  land(*arrive(envelope(0, {Message::kHello}), Link::kLargestKey), 7);
  EXPECT_EQ(link.keys.at(kFirst), std::vector(Link::kLargestKey, std::byte{7}));
  EXPECT_EQ(last_sent().message.kind, Message::kWelcome);
  EXPECT_FALSE(lost(0));
  land(*arrive(envelope(1, {Message::kHello}), 8));
  EXPECT_TRUE(lost(0));
}

TEST_F(OrderedLinkTest, OnlyPostsAndRowsArePutAndOnlyWithAKey) {
  offer_puts();
  EXPECT_TRUE(is_put(Message::kPost, 0, 100));
  EXPECT_TRUE(is_put(Message::kRows, 100, 100));
  EXPECT_FALSE(is_put(Message::kChunk, 200, 100));
  EXPECT_FALSE(is_put(Message::kPost, 0, 100, /*neighbour=*/1));
  EXPECT_EQ(ordered_link.puts(), 2);
}

TEST_F(OrderedLinkTest, NoPutSharesAByteWithAnUnconfirmedPayload) {
  offer_puts();
  EXPECT_FALSE(is_put(Message::kChunk, 100, 100));
  EXPECT_FALSE(is_put(Message::kPost, 199, 1));
  EXPECT_TRUE(is_put(Message::kPost, 200, 100));
  EXPECT_TRUE(is_put(Message::kPost, 50, 50));
  EXPECT_FALSE(is_put(Message::kRows, 0, 51));  // The earlier one is a put this time.
}

TEST_F(OrderedLinkTest, APayloadIsConfirmedOnceTheNeighbourHasDeliveredIt) {
  offer_puts();
  EXPECT_TRUE(is_put(Message::kPost, 0, 100));
  const uint64_t first = last_sent().number;
  EXPECT_TRUE(is_put(Message::kPost, 100, 100));
  acknowledge(first + 1);
  acknowledge(first + 2, Nonce{33, 44});
  EXPECT_FALSE(is_put(Message::kPost, 100, 100));
  EXPECT_TRUE(is_put(Message::kPost, 0, 100));
}

TEST_F(OrderedLinkTest, OnlyWhatHasBeenDeliveredIsAcknowledged) {
  const auto acknowledged = [&] {
    ordered_link.send(0, {Message::kCredit});
    return last_sent().delivered;
  };
  const auto first = arrive(chunk(0, 0, 0), 64);
  land(*arrive(chunk(1, 1, 64), 64));
  EXPECT_EQ(acknowledged(), 0U);
  land(*first);
  EXPECT_EQ(acknowledged(), 2U);
}

TEST_F(OrderedLinkTest, APutIsShownInItsTurnWithItsLength) {
  arrive(put(1, {Message::kRows, 0, 0, 9, kStart}, kRing), 0);
  const auto post = arrive(envelope(0, {Message::kPost, 0, 0, 2}), kStart);
  EXPECT_EQ(filled(0), 0U);
  land(*post);
  EXPECT_EQ(filled(0), 9U);
  EXPECT_EQ(mailbox(0).filled[0].bytes, kRing);
}

TEST_F(OrderedLinkTest, APayloadIsNotFetchedWhileAnEarlierPutMayBeLanding) {
  const auto later = arrive(envelope(1, {Message::kPost, 0, 0, 4}), kBox);
  EXPECT_FALSE(later->fetched);
  arrive(put(0, {Message::kPost, 0, 0, 2}, kBox), 0);
  EXPECT_EQ(mailbox(0).posted, 2U);
  land(*later);
  EXPECT_EQ(mailbox(0).posted, 4U);
}

// An earlier run of the same job is another group too: each draws its own nonce.
TEST_F(OrderedLinkTest, AnotherGroupIsRefused) {
  expect_refused_with([](Envelope& stray) { stray.group[0] ^= 1; });
  expect_refused_with([](Envelope& stray) { stray.group[1] ^= uint64_t{1} << 63; });
}

TEST_F(OrderedLinkTest, AnotherProtocolVersionIsRefused) {
  expect_refused_with([](Envelope& stray) { --stray.version; });
  expect_refused_with([](Envelope& stray) { ++stray.version; });
}

TEST_F(OrderedLinkTest, ASourceThatIsNoNeighbourIsRefused) {
  for (const int source : {-1, 0, kOwnRank, kSecond + 1, INT32_MAX}) {
    expect_refused_with([&](Envelope& stray) { stray.source = source; });
  }
}

TEST_F(OrderedLinkTest, AnEnvelopeOfAnotherSizeIsRefused) {
  for (const size_t bytes : {size_t{0}, sizeof(Envelope) - 1, sizeof(Envelope) + 1}) {
    expect_refused(chunk(next, 0, 0), bytes);
  }
}

TEST_F(OrderedLinkTest, ANumberThatIsFarAheadIsRefused) {
  expect_refused_with([](Envelope& stray) { stray.number += 1 << 20; });
  expect_refused_with([](Envelope& stray) { stray.number = UINT64_MAX; });
}

TEST_F(OrderedLinkTest, ADuplicateIsRefusedWhereverTheOriginalIs) {
  const auto second = arrive(chunk(1, 1, 64), 64);
  EXPECT_TRUE(arrive(chunk(1, 1, 64), 64)->destroyed);  // Queued.
  const auto first = arrive(chunk(0, 0, 0), 64);
  EXPECT_TRUE(arrive(chunk(0, 0, 0), 64)->destroyed);  // Landing.
  land(*first);
  land(*second);
  EXPECT_TRUE(arrive(chunk(1, 1, 64), 64)->destroyed);  // Delivered.
  EXPECT_EQ(ordered_link.refused(), 3);
  EXPECT_EQ(inbox.chunks(), 2);
  EXPECT_FALSE(lost(0));
}

TEST_F(OrderedLinkTest, WhatHasLandedIsDeliveredBeforeALossAndNothingAfterIt) {
  const auto landed = arrive(chunk(0, 0, 0), 64);
  const auto moving = arrive(chunk(1, 1, 64), 64);
  landed->land(std::byte{1});
  link.lose(kFirst);
  ordered_link.progress(inbox);
  EXPECT_EQ(text(filled(0), filled(1)), "10");
  EXPECT_TRUE(lost(0) && moving->destroyed);
  EXPECT_FALSE(arrive(chunk(1, 1, 64), 64)->fetched);
  ordered_link.send(0, {Message::kCredit});
  EXPECT_TRUE(link.sent.empty());
}

TEST_F(OrderedLinkTest, AFailedTransferIsNeverShown) {
  arrive(chunk(0, 0, 0), 64)->state = Payload::State::kFailed;
  ordered_link.progress(inbox);
  EXPECT_EQ(filled(0), 0U);
  EXPECT_TRUE(lost(0));
}

// A message that makes no sense has its number in the order, so nothing after it can be trusted,
// and the neighbour is dropped.
struct Nonsense {
  const char* name;
  Message message;
  size_t bytes;
  uint64_t put_bytes = 0;
};
class NonsenseTest : public OrderedLinkTest, public testing::WithParamInterface<Nonsense> {};

const std::array kNonsense{Nonsense{"ChunkPastTheRing", {Message::kChunk, 0, 0, 1, kBox - 63}, 64},
                           Nonsense{"ChunkOnThePost", {Message::kChunk, 0, 0, 1, kStart - 1}, 1},
                           Nonsense{"RowsOnThePost", {Message::kRows, 0, 0, 1, kStart - 1}, 1},
                           Nonsense{"RowsPastTheBox", {Message::kRows, 0, 0, 1, kStart}, kRing + 1},
                           Nonsense{"ChunkBeforeTheRing", {Message::kChunk, 0, 0, 1, -1}, 1},
                           Nonsense{"NoSuchBuffer", {Message::kChunk, kBuffers, 0, 1, kStart}, 1},
                           Nonsense{"NoSuchStage", {Message::kChunk, 0, kMaxChunks, 1, kStart}, 1},
                           Nonsense{"NoSuchKind", {Message::Kind{200}}, 0},
                           Nonsense{"NoSuchRank", {Message::kLost, 0, 0, kMaxRanks}, 0},
                           Nonsense{"ShortPost", {Message::kPost, 0, 0, 1}, kStart - 1},
                           Nonsense{"LongPost", {Message::kPost, 0, 0, 1}, kBox + 1},
                           Nonsense{"NegativeCredit", {Message::kPost, 0, 0, 1, -1}, kStart},
                           Nonsense{"LongPut", {Message::kPost, 0, 0, 1}, 0, kBox + 1},
                           Nonsense{"HugePut", {Message::kRows, 0, 0, 1, kStart}, 0, UINT64_MAX},
                           Nonsense{"PutWithAPayload", {Message::kPost, 0, 0, 1}, kStart, kStart},
                           Nonsense{"PutOfAChunk", {Message::kChunk, 0, 0, 1, kStart}, 0, 64},
                           Nonsense{"PutOfAKey", {Message::kHello}, 0, 8},
                           Nonsense{"LongKey", {Message::kHello}, Link::kLargestKey + 1},
                           Nonsense{"LongFault", {Message::kHalted, 0, 0, 1}, sizeof(Fault) + 1},
                           Nonsense{"EmptyErrorText", {Message::kErrorText, 0, 0, 1}, 0},
                           Nonsense{"CreditWithAPayload", {Message::kCredit, 0, 0, 1}, 1}};
INSTANTIATE_TEST_SUITE_P(, NonsenseTest, testing::ValuesIn(kNonsense),
                         [](const auto& info) { return info.param.name; });

TEST_P(NonsenseTest, EndsThatConnectionOnly) {
  const auto payload = arrive(put(0, GetParam().message, GetParam().put_bytes), GetParam().bytes);
  EXPECT_FALSE(payload && payload->fetched);
  EXPECT_TRUE(lost(0));
  EXPECT_NE(inbox.connection(0).loss_reason.find("makes no sense"), std::string::npos);
  land(*arrive(chunk(0, 0, kRing - 64, kSecond), 64));
  EXPECT_EQ(filled(0, 1), 1U);
  EXPECT_FALSE(lost(1));
}

}  // namespace
}  // namespace ferry::test
