// The trace's sample ring and rate meter, in cases that only a GPU, or another host's clock, would
// otherwise exercise.
#include <gmock/gmock.h>

#include "engine/proxy/rate_meter.h"
#include "engine/trace/ring.h"

namespace ferry {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Plays the device. A sample has three words: its length, and its number twice.
class RingTest : public testing::Test {
 protected:
  static constexpr int kBits = 4;

  void write_word(uint64_t sample, int i) {
    const uint64_t position = 3 * sample + i;
    words.at(position % words.size()) =
        (i == 0 ? 3 | RingWord::kOpens : sample) | RingWord::lap_of(position, kBits);
  }
  void write(uint64_t sample) {
    for (int i = 0; i < 3; ++i) write_word(sample, i);
  }
  std::vector<uint64_t> next() {
    const std::span<const uint64_t> values = ring.next();
    return {values.begin(), values.end()};
  }

  std::array<uint64_t, 1 << kBits> words{};
  SampleRing ring{words.data(), kBits};
};

TEST_F(RingTest, ASampleShowsOnlyOnceAllItsWordsHaveCome) {
  for (uint64_t sample = 0; sample < 20; ++sample) {
    for (const int i : {2, 0, 1}) {
      EXPECT_THAT(next(), IsEmpty());
      write_word(sample, i);
    }
    EXPECT_THAT(next(), ElementsAre(3, sample, sample));
  }
  EXPECT_FALSE(ring.overrun());
}

TEST_F(RingTest, LapsOutlastTheirCounter) {
  const uint64_t samples = (uint64_t{1} << (64 - RingWord::kLapShift)) * words.size() / 2;
  for (uint64_t sample = 0; sample < samples; ++sample) {
    write(sample);
    ASSERT_EQ(ring.next().size(), 3);
    ASSERT_TRUE(ring.next().empty());
  }
  EXPECT_FALSE(ring.overrun());
}

TEST_F(RingTest, AnOverrunIsReportedAndTheLaterSamplesComeWhole) {
  uint64_t written = 0;
  for (int burst = 6; burst < 40; ++burst) {
    for (int i = 0; i < burst; ++i) write(written++);
    for (std::vector<uint64_t> values = next(); !values.empty(); values = next()) {
      EXPECT_THAT(values, ElementsAre(3, values[1], values[1]));
    }
    EXPECT_TRUE(ring.overrun());
    write(written);
    EXPECT_THAT(next(), ElementsAre(3, written, written));
    EXPECT_FALSE(ring.overrun());
    ++written;
  }
}

TEST(RateMeter, CountsNeitherIdleTimeNorTheDifferenceOfTheClocks) {
  constexpr int64_t kLatency = 7;
  for (const int64_t ahead : {int64_t{0}, int64_t{1} << 50, -(int64_t{1} << 50)}) {
    RateMeter rate_meter{};
    // Every 10 ms a small message goes, and then three chunks together that take 1 ms each.
    for (int64_t sent = 1'000'000; sent < 2'000'000'000; sent += 10'000'000) {
      rate_meter.record(sent + ahead, sent + kLatency, 0);
      for (int chunk = 1; chunk <= 3; ++chunk) {
        rate_meter.record(sent + ahead, sent + kLatency + chunk * 1'000'000, 500);
      }
    }
    EXPECT_EQ(rate_meter.bytes(), 200 * 3 * 500);
    EXPECT_EQ(rate_meter.busy_ns(), 200 * 3 * 1'000'000);
  }
}

}  // namespace
}  // namespace ferry
