#include "engine/group/fd_exchange.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "core/error.h"

namespace ferry {
namespace {

class CourierTest : public testing::Test {
 protected:
  void send_from_another_process(const Nonce& label, int rank) const {
    const auto send = [&] {
      Courier::send(courier.address(), 0, label, rank, {segment});
      ::_exit(0);
    };
    EXPECT_EXIT(send(), testing::ExitedWithCode(0), "");
  }

  static ptrdiff_t open_descriptors() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  }

  Courier courier;
  Nonce group = random_nonce();
  std::shared_ptr<Segment> segment = allocate_host_segment(4096);
  Parcel parcel{};
};

TEST_F(CourierTest, AThreadGetsTheSegmentsThemselves) {
  EXPECT_FALSE(courier.receive(group, parcel));
  Courier::send(courier.address(), 0, group, 3, {segment});
  ASSERT_TRUE(courier.receive(group, parcel));
  EXPECT_EQ(parcel.rank, 3);
  EXPECT_EQ(parcel.segments, Segments{segment});
  EXPECT_TRUE(parcel.descriptors.empty());
}

TEST_F(CourierTest, AProcessGetsDescriptorsThatOutliveTheSender) {
  send_from_another_process(group, 3);
  ASSERT_TRUE(courier.receive(group, parcel));
  EXPECT_EQ(parcel.rank, 3);
  EXPECT_TRUE(parcel.segments.empty());
  ASSERT_EQ(parcel.descriptors.size(), 1U);
  segment->data()[100] = std::byte{7};
  EXPECT_EQ(map_host_segment(parcel.descriptors[0], 4096)->data()[100], std::byte{7});
}

TEST_F(CourierTest, AParcelOfAnotherGroupIsRefusedAndBlocksNoOther) {
  const ptrdiff_t before = open_descriptors();
  send_from_another_process({group[0] ^ 1, group[1]}, 1);
  send_from_another_process({group[0], group[1] ^ 1}, 2);
  send_from_another_process(group, 3);
  // Each call gives up after a moment, which a busy machine may spend on the strangers.
  ASSERT_TRUE(courier.receive(group, parcel) || courier.receive(group, parcel) ||
              courier.receive(group, parcel));
  EXPECT_EQ(parcel.rank, 3);
  EXPECT_EQ(courier.refused(), 2);
  parcel = {};
  EXPECT_EQ(open_descriptors(), before);
}

TEST_F(CourierTest, SendingToACourierThatHasGoneIsAnError) {
  const Nonce gone = Courier().address();
  EXPECT_THROW(Courier::send(gone, 0, group, 1, {segment}), Error);
  EXPECT_EQ(segment.use_count(), 1);
}

}  // namespace
}  // namespace ferry
