// The tests can fail: the link breaks its contract on purpose, and each fault must be caught.
#include <gmock/gmock.h>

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

// Changes the first chunk that rank 0 sends in an operation.
Interceptor spoil(uint64_t operation, const Change& change) {
  return [=](Packet packet) {
    if (packet.kind() == Message::kChunk && packet.envelope.source == 0 &&
        packet.envelope.message.epoch == round_epoch(operation, 0)) {
      change(packet);
    }
    return std::vector{packet};
  };
}

// Every message of a whole job, by source and number.
using Recording = std::map<std::pair<int, uint64_t>, Packet>;

Recording record(int job_number, bool verify = false) {
  Recording recording;
  std::mutex mutex;
  const auto keep = [&](const Packet& packet) {
    const std::scoped_lock lock(mutex);
    (recording[{packet.envelope.source, packet.envelope.number}] = packet).detach();
    return std::vector{packet};
  };
  const JobSetup setup{.nodes = "ab", .verify = verify, .number = job_number, .interceptor = keep};
  EXPECT_THAT(Job(setup).run_steadily(kRounds, kSmall), Each(""));
  return recording;
}

// ---- What only the rows can show ----

Change signal_early(bool /*verify*/) {
  return [](Packet& packet) { packet.premature = true; };
}

Change flip_a_bit(bool /*verify*/) {
  return [](Packet& packet) { packet.detach()[6] ^= std::byte{0x10}; };
}

// The envelope stays this job's. A checksum must tell even a job whose rows are all the same.
Change swap_in_another_jobs_rows(bool verify) {
  return [other = record(verify ? 0 : 1, verify)](Packet& packet) {
    for (const auto& [key, twin] : other) {
      if (twin.kind() == Message::kChunk && twin.to == packet.to &&
          twin.envelope.message.epoch == packet.envelope.message.epoch) {
        packet.payload = twin.payload;
      }
    }
  };
}

struct Damage {
  const char* name;
  uint64_t operation;
  Change (*prepare)(bool verify);

  [[nodiscard]] const char* op() const { return operation == kDispatch ? "dispatch" : "combine"; }
};

class Damaged : public testing::TestWithParam<Damage> {
 protected:
  static std::vector<std::string> outcomes(bool verify) {
    const Interceptor interceptor = spoil(GetParam().operation, GetParam().prepare(verify));
    return Job({.nodes = "ab", .verify = verify, .interceptor = interceptor})
        .run_steadily(kRounds, kSmall);
  }
};

const std::array kDamages{Damage{"SignalBeforeData", kDispatch, signal_early},
                          Damage{"SignalBeforeData", kCombine, signal_early},
                          Damage{"FlippedBit", kDispatch, flip_a_bit},
                          Damage{"FlippedBit", kCombine, flip_a_bit},
                          Damage{"RowsOfAnotherJob", kDispatch, swap_in_another_jobs_rows},
                          Damage{"RowsOfAnotherJob", kCombine, swap_in_another_jobs_rows}};
INSTANTIATE_TEST_SUITE_P(, Damaged, testing::ValuesIn(kDamages), [](const auto& info) {
  return text(info.param.name, "_", info.param.op());
});

TEST_P(Damaged, TheRowCheckFindsIt) {
  EXPECT_THAT(outcomes(/*verify=*/false)[1],
              StartsWith(text("wrong: ", GetParam().op(), ", round ", kRound)));
}

// Rank 0 may have all that it needs before it hears.
TEST_P(Damaged, VerifyRaisesItAsCorruption) {
  const auto names_it = AllOf(StartsWith(text("corruption: ", GetParam().op(), ": rank 0 sent")),
                              HasSubstr(text("on rank 1, in operation ", GetParam().operation)));
  EXPECT_THAT(outcomes(/*verify=*/true), ElementsAre(AnyOf("", names_it), names_it));
}

// ---- What Ferry can always tell ----

// The job's number is in its rows. An earlier run of the same job has the same rows too.
TEST(FaultInjection, MessagesOfAnotherJobOrAnEarlierRunAreRefused) {
  const std::array others{record(1), record(0)};
  std::atomic<int64_t> injected;
  const auto mix = [&](Packet packet) {
    std::vector<Packet> packets;
    for (const Recording& other : others) {
      const auto twin = other.find({packet.envelope.source, packet.envelope.number});
      if (twin != other.end()) packets.push_back(twin->second);
    }
    injected += std::ssize(packets);
    packets.push_back(std::move(packet));
    return packets;
  };
  Job job({.nodes = "ab", .interceptor = mix});
  EXPECT_THAT(job.run_steadily(kRounds, kSmall), Each(""));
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
    if (packet.kind() == Message::kCredit) connection.old[1].push_back(packet);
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
    uint64_t sent = 0;
  };
  bool renumber_;
  std::array<std::array<Connection, 4>, 4> connections_;  // By source and destination.
};

TEST(FaultInjection, ACreditThatComesTwiceIsRefused) {
  Replayer replayer(/*renumber=*/false);
  Job job({.nodes = "aabb", .interceptor = std::ref(replayer)});
  EXPECT_THAT(job.run_steadily(kRounds, kChunked), Each(""));
  const auto& replayed = replayer.replayed;
  EXPECT_TRUE(replayed[0] > 0 && replayed[1] > 0);
  EXPECT_TRUE(eventually(
      [&] { return job.total(&ferry_network::messages_refused) == replayed[0] + replayed[1]; }));
}

TEST(FaultInjection, AnOldCreditInANewMessageHasNoEffect) {
  Replayer replayer(/*renumber=*/true);
  Job job({.nodes = "aabb", .interceptor = std::ref(replayer)});
  EXPECT_THAT(job.run_steadily(kRounds, kChunked), Each(""));
  EXPECT_TRUE(replayer.replayed[0] > 0 && replayer.replayed[1] > 0);
  EXPECT_EQ(job.total(&ferry_network::messages_refused), 0);
}

TEST(FaultInjection, AChunkThatLacksARowIsCorruptionInCombine) {
  const auto shorten = [](Packet& packet) { packet.payload = packet.payload.subspan(128); };
  Job job({.nodes = "ab", .interceptor = spoil(kCombine, shorten)});
  EXPECT_THAT(job.run_steadily(kRounds + 1, kSmall),
              ElementsAre(StartsWith("corruption"), StartsWith("corruption: combine: rank 0")));
}

}  // namespace
}  // namespace ferry::test
