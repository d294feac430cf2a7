// The heap on a mock device: when a freed block may be reused, and who waits for whom.
#include "engine/heap.h"

#include <random>
#include <span>

#include "mock_device.h"

namespace ferry::test {
namespace {

constexpr int64_t kUnit = 512;
constexpr int64_t kUnits = 32;
constexpr int64_t kWhole = kUnits * kUnit;

class HeapTest : public testing::Test {
 protected:
  using Block = std::unique_ptr<Heap::Block>;

  // Allocates, runs a kernel on the block and frees it. Returns the moment that kernel ends.
  Moment use_once(int64_t bytes, MockStream& stream) {
    const Block block = heap->allocate(bytes, &stream);
    EXPECT_NE(block, nullptr);
    return stream.launch();
  }

  std::shared_ptr<MockDevice> device = std::make_shared<MockDevice>();
  std::shared_ptr<Segment> segment = allocate_host_segment(kWhole);
  std::shared_ptr<Heap> heap = std::make_shared<Heap>(device, segment);
  MockStream& a = device->streams[0];
  MockStream& b = device->streams[1];
  MockStream& c = device->streams[2];
};

TEST_F(HeapTest, AStreamReusesItsOwnBlockWithoutWaiting) {
  use_once(kWhole, a);
  EXPECT_NE(heap->allocate(kWhole, &a), nullptr);
  EXPECT_EQ(a.waits, 0);
}

TEST_F(HeapTest, ReuseComesAfterEveryStreamThatUsedTheBlock) {
  Block block = heap->allocate(kWhole, &a);
  heap->record_stream(block->data() + kWhole - 1, &b);
  const Moment on_a = a.launch();
  const Moment on_b = b.launch();
  block.reset();
  const Moment unrelated = b.launch();

  ASSERT_NE(heap->allocate(kUnit, &c), nullptr);
  EXPECT_TRUE(includes(c.end, on_a));
  EXPECT_TRUE(includes(c.end, on_b));
  EXPECT_FALSE(includes(c.end, unrelated));
}

TEST_F(HeapTest, IdleMemoryIsPreferredToWaiting) {
  use_once(kUnit, a);
  const Block other = heap->allocate(kUnit, &b);
  EXPECT_EQ(other->offset(), kUnit);
  device->finish(a);
  EXPECT_EQ(heap->allocate(kUnit, &b)->offset(), 0);
  EXPECT_EQ(b.waits, 0);
}

TEST_F(HeapTest, AGraphPinsWhatItAllocatedOrUsed) {
  Block earlier = heap->allocate(kWhole / 2, &a);
  b.graph = std::make_shared<int>();
  heap->record_stream(earlier->data(), &b);
  ASSERT_NE(heap->allocate(kWhole / 2, &b), nullptr);
  std::shared_ptr<int> graph = std::move(b.graph);
  earlier.reset();

  EXPECT_EQ(heap->allocate(1, &a), nullptr);
  EXPECT_EQ(heap->used(), kWhole);
  graph.reset();
  EXPECT_NE(heap->allocate(kWhole, &a), nullptr);
}

TEST_F(HeapTest, FreeingWaitsUntilTheStreamHasStoppedCapturing) {
  Block block = heap->allocate(kWhole, &a);
  const Moment used = a.launch();
  a.graph = std::make_shared<int>();
  block.reset();
  EXPECT_EQ(heap->allocate(1, &b), nullptr);

  const std::shared_ptr<int> graph = std::move(a.graph);
  ASSERT_NE(heap->allocate(1, &b), nullptr);
  EXPECT_TRUE(includes(b.end, used));
}

TEST_F(HeapTest, AGraphTakesOnlyIdleMemory) {
  use_once(kWhole, a);
  a.graph = std::make_shared<int>();
  EXPECT_EQ(heap->allocate(1, &a), nullptr);
  device->finish(a);
  EXPECT_NE(heap->allocate(1, &a), nullptr);
}

TEST_F(HeapTest, ABlockThatAnyStreamMayUseComesBackWhenAllHavePassedAndHoldsUpNone) {
  Block block = heap->allocate(kWhole, &a);
  heap->record_stream(block->data(), FERRY_ANY_STREAM);
  b.launch();
  block.reset();
  EXPECT_EQ(heap->used(), 0);
  EXPECT_EQ(heap->allocate(1, &a), nullptr);
  device->finish(a);
  EXPECT_EQ(heap->allocate(1, &a), nullptr);

  device->finish(b);
  b.launch();
  EXPECT_NE(heap->allocate(kWhole, &a), nullptr);
  EXPECT_EQ(a.waits, 0);
}

TEST_F(HeapTest, AnAllocationDoesNotPollEveryFreedBlock) {
  constexpr int kBlocks = 2000;
  heap = std::make_shared<Heap>(device, allocate_host_segment(4 * kBlocks * kUnit));
  std::vector<Block> kept;
  for (int i = 0; i < kBlocks; ++i) {
    use_once(kUnit, a);
    kept.push_back(heap->allocate(2 * kUnit, &b));
  }
  EXPECT_LT(device->polls, 20 * kBlocks);
}

TEST_F(HeapTest, ASuspendedHeapAllocatesNothing) {
  use_once(kUnit, a);
  heap->set_suspended(true);
  EXPECT_EQ(heap->allocate(1, &a), nullptr);
  heap->set_suspended(false);
  EXPECT_NE(heap->allocate(kWhole, &a), nullptr);
}

TEST_F(HeapTest, OnlyNeighboursCoalesce) {
  std::array<Block, kUnits> blocks;
  for (Block& block : blocks) block = heap->allocate(1, &a);
  EXPECT_EQ(heap->used(), kWhole);
  for (int i = 0; i < kUnits; i += 2) blocks.at(i).reset();
  EXPECT_EQ(heap->allocate(kUnit + 1, &a), nullptr);
  blocks[5].reset();
  EXPECT_EQ(heap->allocate(3 * kUnit + 1, &a), nullptr);
  const Block merged = heap->allocate(3 * kUnit, &a);
  ASSERT_NE(merged, nullptr);
  EXPECT_EQ(merged->offset(), 4 * kUnit);
}

TEST_F(HeapTest, OnlyRangesWhollyInsideHaveAnOffset) {
  EXPECT_EQ(heap->offset_of(segment->data(), kWhole), 0);
  EXPECT_EQ(heap->offset_of(segment->data() + kWhole - 8, 8), kWhole - 8);
  EXPECT_EQ(heap->offset_of(segment->data() + kWhole - 8, 9), -1);
  EXPECT_EQ(heap->offset_of(nullptr, 1), -1);
  EXPECT_EQ(std::make_shared<Heap>(device, nullptr)->offset_of(segment->data(), 1), -1);
}

// Checks each block against all that has ever been done to its memory.
class HeapModel : public HeapTest, public testing::WithParamInterface<int> {
 protected:
  struct Unit {
    bool live = false;
    Moment last_use{};
    std::vector<std::weak_ptr<int>> graphs;
  };
  struct LiveBlock {
    Block block;
    std::span<Unit> units;
  };

  void allocate(int64_t bytes, MockStream& stream) {
    Block block = heap->allocate(bytes, &stream);
    if (!block) return;
    ASSERT_EQ(block->offset() % kUnit, 0);
    ASSERT_LE(block->offset() + bytes, kWhole);
    const auto covered =
        std::span(units).subspan(block->offset() / kUnit, (bytes + kUnit - 1) / kUnit);
    Moment safe = device->done;
    if (!stream.graph) advance(safe, stream.end);  // A graph may replay on any stream.
    for (Unit& unit : covered) {
      ASSERT_FALSE(std::exchange(unit.live, true));
      ASSERT_TRUE(includes(safe, unit.last_use));
      ASSERT_TRUE(std::ranges::all_of(unit.graphs, &std::weak_ptr<int>::expired));
      unit.graphs.clear();
    }
    touch(live_blocks.emplace_back(LiveBlock{std::move(block), covered}), stream);
    ++allocations;
  }

  static void touch(const LiveBlock& used, MockStream& stream) {
    for (Unit& unit : used.units) {
      if (stream.graph) {
        unit.graphs.emplace_back(stream.graph);
      } else {
        advance(unit.last_use, stream.launch());
      }
    }
  }

  void free(size_t index) {
    for (Unit& unit : live_blocks[index].units) unit.live = false;
    std::swap(live_blocks[index], live_blocks.back());
    live_blocks.pop_back();
  }

  std::array<Unit, kUnits> units;
  std::vector<LiveBlock> live_blocks;
  int allocations = 0;
};

INSTANTIATE_TEST_SUITE_P(Seed, HeapModel, testing::Range(0, 3));

TEST_P(HeapModel, NoBlockIsReusedEarlyAndNoneIsLost) {
  std::mt19937 random(GetParam());
  std::vector<std::shared_ptr<int>> graphs;
  for (int step = 0; step < 10000 && !HasFailure(); ++step) {
    MockStream& stream = device->streams.at(random() % kStreams);
    const auto choice = random() % 100;
    if (choice < 35 || (live_blocks.empty() && choice < 85)) {
      allocate(static_cast<int64_t>(1 + random() % (6 * kUnit)), stream);
    } else if (choice < 70) {
      free(random() % live_blocks.size());
    } else if (choice < 73 && !stream.graph) {  // A stream that is not declared.
      const LiveBlock& used = live_blocks[random() % live_blocks.size()];
      heap->record_stream(used.block->data(), FERRY_ANY_STREAM);
      touch(used, stream);
    } else if (choice < 85) {
      const LiveBlock& used = live_blocks[random() % live_blocks.size()];
      heap->record_stream(used.block->data() + random() % (used.units.size() * kUnit), &stream);
      touch(used, stream);
    } else if (choice < 90) {
      device->finish(stream);
    } else if (choice < 91 && !stream.graph) {
      stream.graph = std::make_shared<int>();
    } else if (stream.graph) {
      graphs.push_back(std::move(stream.graph));
    } else if (!graphs.empty()) {
      graphs.erase(graphs.begin());
    }
  }
  EXPECT_GT(allocations, 1000);
  EXPECT_GT(a.waits + b.waits + c.waits, 100);

  live_blocks.clear();
  graphs.clear();
  for (MockStream& stream : device->streams) stream.graph.reset();
  EXPECT_EQ(heap->used(), 0);
  for (const MockStream& stream : device->streams) device->finish(stream);
  EXPECT_NE(heap->allocate(kWhole, &a), nullptr);
}

}  // namespace
}  // namespace ferry::test
