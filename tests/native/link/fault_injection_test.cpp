// The tests can fail: the link breaks its contract on purpose, and each fault must be caught.
#include <gmock/gmock.h>

#include <cstring>
#include <map>
#include <mutex>

#include "job.h"

namespace ferry::test {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

// In a steady job, this round finds the rows of round 0 in its buffers, each where its own will
// lie.
constexpr int kRound = 2;
constexpr int kRounds = kRound + 1;
constexpr uint64_t kDispatch = 2 * kRound + 1;
constexpr uint64_t kCombine = kDispatch + 1;

using Change = std::function<void(Packet&)>;

// How the rows cross.
struct Way {
  const char* name;
  int tokens;
  bool puts;
};
constexpr Way kInChunks{"chunks", kOneLap, true};
constexpr std::array kWays{kInChunks, Way{"fetched", kSmall, false}, Way{"put", kSmall, true}};

// Where a payload's rows, and their tables, begin.
size_t body_of(const Packet& packet) {
  constexpr int kBins = 2 * (RoundTrip::kExpertsPerRank + 1);
  if (packet.kind() != Message::kPost) return 0;
  return NetPost::bytes(packet.operation() % 2 == 1 ? kBins : 0);
}

// Changes the first rows that rank 0 sends in an operation.
Interceptor spoil(const Way& way, uint64_t operation, const Change& change) {
  const bool small = way.tokens == kSmall;
  return [=](Packet packet) {
    if (packet.kind() == (small ? Message::kPost : Message::kChunk) &&
        packet.envelope.source == 0 &&
        packet.envelope.message.epoch == (small ? operation : round_epoch(operation, 0))) {
      EXPECT_EQ(packet.put_at.has_value(), small && way.puts);
      change(packet);
    }
    return std::vector{packet};
  };
}

// Every message of a whole job, by source and number.
using Recording = std::map<std::pair<int, uint64_t>, Packet>;

Recording record(const Way& way, int job_number, bool verify = false) {
  Recording recording;
  std::mutex mutex;
  const auto keep = [&](const Packet& packet) {
    const std::scoped_lock lock(mutex);
    (recording[{packet.envelope.source, packet.envelope.number}] = packet).detach();
    return std::vector{packet};
  };
  const JobSetup setup{
      .nodes = "ab", .verify = verify, .number = job_number, .puts = way.puts, .interceptor = keep};
  EXPECT_THAT(Job(setup).run_steadily(kRounds, way.tokens), Each(""));
  return recording;
}

// ---- What only the rows can show ----

Change signal_early(const Way& /*way*/, bool /*verify*/) {
  return [](Packet& packet) { packet.cut_at = body_of(packet); };
}

// A chunk begins with a row. A post ends with two, or with a row and its checksum.
Change flip_a_bit(const Way& /*way*/, bool /*verify*/) {
  return [](Packet& packet) {
    const size_t row =
        packet.kind() == Message::kPost ? packet.payload.size() - 2 * kCellAlignment : 0;
    packet.detach()[row + 6] ^= std::byte{0x10};
  };
}

// The envelope and the header stay this job's. A checksum must tell even a job whose rows are all
// the same.
Change swap_in_another_jobs_rows(const Way& way, bool verify) {
  return [other = record(way, verify ? 0 : 1, verify)](Packet& packet) {
    for (const auto& [key, twin] : other) {
      if (twin.kind() == packet.kind() && twin.to == packet.to &&
          twin.envelope.message.epoch == packet.envelope.message.epoch) {
        ASSERT_EQ(twin.payload.size(), packet.payload.size());
        const size_t body = body_of(packet);
        std::ranges::copy(twin.payload.subspan(body), packet.detach().subspan(body).begin());
        return;
      }
    }
  };
}

struct Damage {
  const char* name;
  uint64_t operation;
  Change (*prepare)(const Way& way, bool verify);

  [[nodiscard]] const char* op() const { return operation == kDispatch ? "dispatch" : "combine"; }
};

class Damaged : public testing::TestWithParam<std::tuple<Damage, Way>> {
 protected:
  static const Damage& damage() { return std::get<Damage>(GetParam()); }
  static std::vector<std::string> outcomes(bool verify) {
    const Way& way = std::get<Way>(GetParam());
    const Interceptor interceptor = spoil(way, damage().operation, damage().prepare(way, verify));
    return Job({.nodes = "ab", .verify = verify, .puts = way.puts, .interceptor = interceptor})
        .run_steadily(kRounds, way.tokens);
  }
};

const std::array kDamages{Damage{"SignalBeforeData", kDispatch, signal_early},
                          Damage{"SignalBeforeData", kCombine, signal_early},
                          Damage{"FlippedBit", kDispatch, flip_a_bit},
                          Damage{"FlippedBit", kCombine, flip_a_bit},
                          Damage{"RowsOfAnotherJob", kDispatch, swap_in_another_jobs_rows},
                          Damage{"RowsOfAnotherJob", kCombine, swap_in_another_jobs_rows}};
INSTANTIATE_TEST_SUITE_P(, Damaged,
                         testing::Combine(testing::ValuesIn(kDamages), testing::ValuesIn(kWays)),
                         [](const auto& info) {
                           const Damage& damage = std::get<Damage>(info.param);
                           return text(damage.name, "_", damage.op(), "_",
                                       std::get<Way>(info.param).name);
                         });

TEST_P(Damaged, TheRowCheckFindsIt) {
  EXPECT_THAT(outcomes(/*verify=*/false)[1],
              StartsWith(text("wrong: ", damage().op(), ", round ", kRound)));
}

// Rank 0 may have all that it needs before it hears.
TEST_P(Damaged, VerifyRaisesItAsCorruption) {
  const auto names_it = AllOf(StartsWith(text("corruption: ", damage().op(), ": rank 0 sent")),
                              HasSubstr(text("on rank 1, in operation ", damage().operation)));
  EXPECT_THAT(outcomes(/*verify=*/true), ElementsAre(AnyOf("", names_it), names_it));
}

// ---- What Ferry can always tell ----

class Strangers : public testing::TestWithParam<Way> {};
INSTANTIATE_TEST_SUITE_P(, Strangers, testing::ValuesIn(kWays),
                         [](const auto& info) { return info.param.name; });

// The job's number is in its rows. An earlier run of the same job has the same rows too.
TEST_P(Strangers, MessagesOfAnotherJobOrAnEarlierRunAreRefused) {
  const Way& way = GetParam();
  const std::array others{record(way, 1), record(way, 0)};
  std::atomic<int64_t> injected;
  const auto mix = [&](Packet packet) {
    std::vector<Packet> packets;
    for (const Recording& other : others) {
      const auto twin = other.find({packet.envelope.source, packet.envelope.number});
      if (twin == other.end()) continue;
      packets.push_back(twin->second);
      // A stranger has no key, so of its put only the envelope comes.
      if (std::exchange(packets.back().put_at, {})) packets.back().payload = {};
    }
    injected += std::ssize(packets);
    packets.push_back(std::move(packet));
    return packets;
  };
  Job job({.nodes = "ab", .puts = way.puts, .interceptor = mix});
  EXPECT_THAT(job.run_steadily(kRounds, way.tokens), Each(""));
  EXPECT_EQ(job.total(&ferry_network::messages_put) > 0, way.puts);
  EXPECT_GT(injected, 0);
  EXPECT_TRUE(eventually([&] { return job.total(&ferry_network::messages_refused) == injected; }));
}

// Follows each message with two credits that its sender has given before: one for a stage, and one
// for a buffer. The chunks are slow, so a credit that counted would let rows be overwritten unread.
class Replayer {
 public:
  explicit Replayer(bool renumber) : renumber_(renumber) {}

  std::vector<Packet> operator()(Packet packet) {
    Connection& connection = connections_.at(packet.envelope.source).at(packet.to);
    if (packet.kind() == Message::kDrained) connection.old[0].push_back(packet);
    if (packet.kind() == Message::kPost && packet.envelope.message.offset != 0) {
      // A copy is not the whole post, so it waits two operations, by when the post has arrived.
      std::vector<Packet>& credits = connection.credits;
      credits.push_back(credit_in(packet));
      if (credits.size() > 2) connection.old[1].push_back(credits[credits.size() - 3]);
    }
    if (packet.kind() == Message::kChunk) packet.stall = 5;
    std::vector packets{packet};
    for (size_t kind = 0; kind < 2 && packet.kind() <= Message::kCredit; ++kind) {
      const std::vector<Packet>& old = connection.old.at(kind);
      if (old.empty()) continue;
      packets.push_back(old[packet.envelope.number * 7919 % old.size()]);
      replayed.at(kind).fetch_add(1, std::memory_order_relaxed);
    }
    for (Packet& each : packets) {
      if (renumber_) each.envelope.number = connection.sent++;
    }
    return packets;
  }

  std::array<std::atomic<int64_t>, 2> replayed;

 private:
  struct Connection {
    std::array<std::vector<Packet>, 2> old;
    std::vector<Packet> credits;
    uint64_t sent = 0;
  };

  // The credit that came with a post, as a message of its own.
  static Packet credit_in(const Packet& post) {
    constexpr int kBuffers = 4;
    const auto credit = static_cast<uint64_t>(post.envelope.message.offset);
    Packet packet{.to = post.to, .envelope = post.envelope};
    packet.envelope.message = {Message::kCredit, static_cast<uint16_t>(credit % kBuffers), 0,
                               credit};
    packet.envelope.put_bytes = 0;
    return packet;
  }

  bool renumber_;
  std::array<std::array<Connection, 4>, 4> connections_;  // By source and destination.
};

class Replayed : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(, Replayed, testing::Bool(),
                         [](const auto& info) { return info.param ? "put" : "fetched"; });

TEST_P(Replayed, ACreditThatComesTwiceIsRefused) {
  Replayer replayer(/*renumber=*/false);
  Job job({.nodes = "aabb", .puts = GetParam(), .interceptor = std::ref(replayer)});
  EXPECT_THAT(job.run_steadily(kRounds, kChunked), Each(""));
  EXPECT_EQ(job.total(&ferry_network::messages_put) > 0, GetParam());
  const auto& replayed = replayer.replayed;
  EXPECT_TRUE(replayed[0] > 0 && replayed[1] > 0);
  EXPECT_TRUE(eventually(
      [&] { return job.total(&ferry_network::messages_refused) == replayed[0] + replayed[1]; }));
}

TEST_P(Replayed, AnOldCreditInANewMessageHasNoEffect) {
  Replayer replayer(/*renumber=*/true);
  Job job({.nodes = "aabb", .puts = GetParam(), .interceptor = std::ref(replayer)});
  EXPECT_THAT(job.run_steadily(kRounds, kChunked), Each(""));
  EXPECT_EQ(job.total(&ferry_network::messages_put) > 0, GetParam());
  EXPECT_TRUE(replayer.replayed[0] > 0 && replayer.replayed[1] > 0);
  EXPECT_EQ(job.total(&ferry_network::messages_refused), 0);
}

TEST(FaultInjection, AChunkThatLacksARowIsCorruptionInCombine) {
  const auto shorten = [](Packet& packet) { packet.payload = packet.payload.subspan(128); };
  Job job({.nodes = "ab", .interceptor = spoil(kInChunks, kCombine, shorten)});
  EXPECT_THAT(job.run_steadily(kRounds + 1, kInChunks.tokens),
              ElementsAre(StartsWith("corruption"), StartsWith("corruption: combine: rank 0")));
}

TEST(FaultInjection, ACellOutsideItsMessageIsCorruption) {
  for (const uint64_t operation : {kDispatch, kCombine}) {
    for (const int32_t cell : {-2, INT32_MAX}) {
      const auto misplace = [=](Packet& packet) {
        const size_t head = operation == kDispatch ? sizeof(PackedRoute) * kSmall * RoundTrip::kTopk
                                                   : sizeof(int32_t);
        const std::span table = packet.detach().subspan(body_of(packet) + head);
        for (size_t token = 0; token < kSmall; ++token)
          std::memcpy(&table[token * sizeof cell], &cell, sizeof cell);
      };
      Job job({.nodes = "ab", .interceptor = spoil(kWays[1], operation, misplace)});
      EXPECT_THAT(job.run_steadily(kRounds + 1, kSmall),
                  Each(AllOf(StartsWith("corruption"), HasSubstr(": rank 0"))));
    }
  }
}

}  // namespace
}  // namespace ferry::test
