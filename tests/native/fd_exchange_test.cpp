// Passing segments between threads and between processes, and turning other groups away.
#include "engine/group/fd_exchange.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "core/error.h"

namespace ferry {
namespace {

class FdExchangeTest : public testing::Test {
 protected:
  void send_from_another_process(const Nonce& label, int rank) const {
    const auto send = [&] {
      FdExchange::send(fd_exchange.address(), 0, label, rank, own, nullptr);
      ::_exit(0);
    };
    EXPECT_EXIT(send(), testing::ExitedWithCode(0), "");
  }

  static ptrdiff_t open_descriptors() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  }

  FdExchange fd_exchange;
  Nonce group = random_nonce();
  std::shared_ptr<Segment> segment = allocate_host_segment(4096);
  std::array<Extent, 1> own{Extent{Extent::kHeap, {0, 4096}, segment, {}}};
  PeerExtents segments{};
};

TEST_F(FdExchangeTest, AThreadGetsTheSegmentsThemselves) {
  EXPECT_FALSE(fd_exchange.receive(group, segments));
  FdExchange::send(fd_exchange.address(), 0, group, 3, own, nullptr);
  ASSERT_TRUE(fd_exchange.receive(group, segments));
  EXPECT_EQ(segments.rank, 3);
  ASSERT_EQ(segments.extents.size(), 1U);
  EXPECT_EQ(segments.extents[0].segment, segment);
  EXPECT_EQ(segments.extents[0].descriptor.get(), -1);
}

TEST_F(FdExchangeTest, AProcessGetsDescriptorsThatOutliveTheSender) {
  send_from_another_process(group, 3);
  ASSERT_TRUE(fd_exchange.receive(group, segments));
  EXPECT_EQ(segments.rank, 3);
  ASSERT_EQ(segments.extents.size(), 1U);
  EXPECT_EQ(segments.extents[0].segment, nullptr);
  EXPECT_EQ(segments.extents[0].kind, Extent::kHeap);
  EXPECT_EQ(segments.extents[0].range.bytes, 4096);
  segment->data()[100] = std::byte{7};
  EXPECT_EQ(map_host_segment(segments.extents[0].descriptor, 4096)->data()[100], std::byte{7});
}

TEST_F(FdExchangeTest, AMessageOfAnotherGroupIsRefusedAndBlocksNoOther) {
  const ptrdiff_t before = open_descriptors();
  send_from_another_process({group[0] ^ 1, group[1]}, 1);
  send_from_another_process({group[0], group[1] ^ 1}, 2);
  send_from_another_process(group, 3);
  // Each call gives up after a moment, which a busy machine may spend on the strangers.
  ASSERT_TRUE(fd_exchange.receive(group, segments) || fd_exchange.receive(group, segments) ||
              fd_exchange.receive(group, segments));
  EXPECT_EQ(segments.rank, 3);
  EXPECT_EQ(fd_exchange.refused(), 2);
  segments = {};
  EXPECT_EQ(open_descriptors(), before);
}

TEST_F(FdExchangeTest, SendingToARankThatHasGoneIsAnError) {
  const Nonce gone = FdExchange().address();
  EXPECT_THROW(FdExchange::send(gone, 0, group, 1, own, nullptr), Error);
  EXPECT_EQ(segment.use_count(), 2);
}

TEST_F(FdExchangeTest, AQueueFreesWhatWasNotReadAndThenRefusesMore) {
  auto queue = std::make_unique<FdQueue>();
  const std::shared_ptr<Descriptor> entrance = queue->entrance();
  EXPECT_FALSE(queue->receive(segments));
  FdQueue::send(*entrance, 0, 1, own);
  EXPECT_EQ(segment.use_count(), 3);
  queue.reset();
  EXPECT_THROW(FdQueue::send(*entrance, 0, 1, own), Error);
  EXPECT_EQ(segment.use_count(), 2);
}

}  // namespace
}  // namespace ferry
