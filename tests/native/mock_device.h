// A device whose streams run only when a test says so, and that knows what is ordered after what.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "core/device.h"

namespace ferry::test {

inline constexpr int kStreams = 3;

// A point in the device's work: how many kernels of each stream come before it.
using Moment = std::array<int, kStreams>;

inline void advance(Moment& moment, const Moment& to) {
  for (int i = 0; i < kStreams; ++i) moment[i] = std::max(moment[i], to[i]);
}

inline bool includes(const Moment& later, const Moment& earlier) {
  return std::ranges::equal(later, earlier, std::greater_equal());
}

struct MockStream {
  // Returns the moment at which the new kernel ends.
  Moment launch() {
    ++end.at(index);
    return end;
  }

  int index;
  Moment end{};
  int waits = 0;
  std::shared_ptr<int> graph;  // The one being captured.
};

class MockDevice final : public Device {
 public:
  std::array<MockStream, kStreams> streams{{{0}, {1}, {2}}};
  Moment done{};
  mutable int polls = 0;  // How often events have been queried.

  void finish(const MockStream& stream) { advance(done, stream.end); }

  std::unique_ptr<Event> make_event() override { return std::make_unique<MockEvent>(*this); }
  [[nodiscard]] uint64_t capture(ferry_stream stream) override {
    return reinterpret_cast<uintptr_t>(of(stream).graph.get());
  }
  std::weak_ptr<void> graph_lifetime(ferry_stream stream) override { return of(stream).graph; }

  // The heap has no business with the rest. Above all, it must never make the host wait.
  [[nodiscard]] const DeviceTraits& traits() const override { unexpected(); }
  std::shared_ptr<Segment> reserve(int64_t /*bytes*/) override { unexpected(); }
  void enable_access(const Segment& /*segment*/, Segment::Range /*range*/) override {
    unexpected();
  }
  std::shared_ptr<Segment> allocate_pinned(int64_t /*bytes*/) override { unexpected(); }
  void zero(void* /*device*/, size_t /*bytes*/) override { unexpected(); }
  void write(void* /*device*/, const void* /*host*/, size_t /*bytes*/) override { unexpected(); }
  void read(void* /*host*/, const void* /*device*/, size_t /*bytes*/) override { unexpected(); }
  [[nodiscard]] ferry_stream own_stream() const override { unexpected(); }
  void synchronize_all() override { unexpected(); }

 private:
  class MockEvent final : public Event {
   public:
    explicit MockEvent(const MockDevice& device) : device_(device) {}
    void record(ferry_stream stream) override {
      EXPECT_EQ(of(stream).graph, nullptr) << "an event was recorded in a graph";
      moment_ = of(stream).end;
    }
    bool record_all_streams() override {
      for (const MockStream& stream : device_.streams) advance(moment_, stream.end);
      return true;
    }
    bool query() override {
      ++device_.polls;
      return includes(device_.done, moment_);
    }
    void wait(ferry_stream stream) override {
      EXPECT_EQ(of(stream).graph, nullptr) << "a graph waits for work outside it";
      advance(of(stream).end, moment_);
      ++of(stream).waits;
    }

   private:
    const MockDevice& device_;
    Moment moment_{};
  };

  static MockStream& of(ferry_stream stream) { return *static_cast<MockStream*>(stream); }
  [[noreturn]] static void unexpected() {
    ADD_FAILURE() << "an unexpected call to the device";
    throw std::logic_error("unexpected");
  }
};

}  // namespace ferry::test
