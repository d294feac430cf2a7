// One host's agreement on masks, with the test in the place of its kernels and of the other host.
#include "engine/group/masks.h"

#include <gtest/gtest.h>

#include <memory>

namespace ferry {
namespace {

class MasksOfTwo : public testing::Test {
 protected:
  static constexpr double kTimeout = 1000;

  std::unique_ptr<StatusPage> own = std::make_unique<StatusPage>();
  std::unique_ptr<StatusPage> other = std::make_unique<StatusPage>();
  StatusPages pages{0, {{own.get(), 0}, {other.get(), 1}}, kTimeout, [] { return false; }, [] {}};
  MaskReport report{};
  Masks masks{{0, 2, kTimeout, pages, report, [] { return false; }, [] {}}};
};

TEST_F(MasksOfTwo, ARankThatHasClosedIsMaskedOnlyOnceAKernelMissesIt) {
  report.awaited[1] = 7;  // The kernel has yet to wake, and look at its epoch again.
  other->closed.store(true);
  masks.step();
  EXPECT_EQ(report.ended[1], 1);
  EXPECT_FALSE(masks.agreed(1).masked());

  report.missed[1] = 1;
  masks.step();
  EXPECT_EQ(masks.agreed(1).from(), 7);
}

}  // namespace
}  // namespace ferry
