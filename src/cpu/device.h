// The CPU back end's memory. Its work is done when a call returns, so its streams mean nothing.
#pragma once

#include "core/device.h"
#include "cpu/rows.h"

namespace ferry::cpu {

class HostDevice final : public Device {
 public:
  // Takes the best instruction set that the processor has, or the one in FERRY_CPU_ISA.
  HostDevice();

  [[nodiscard]] const RowKernels& kernels() const { return *kernels_; }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  std::shared_ptr<Segment> reserve(int64_t bytes) override { return reserve_host_segment(bytes); }
  void enable_access(const Segment& /*segment*/, Segment::Range /*range*/) override {}
  std::shared_ptr<Segment> allocate_pinned(int64_t bytes) override {
    return allocate_host_segment(bytes);
  }
  void wake_ctas(std::byte* wait_queue) override;
  void zero(void* device, size_t bytes) override;
  void write(void* device, const void* host, size_t bytes) override;
  void read(void* host, const void* device, size_t bytes) override;
  [[nodiscard]] ferry_stream own_stream() const override { return nullptr; }
  void synchronize_all() override {}
  std::unique_ptr<Event> make_event() override;
  [[nodiscard]] uint64_t capture(ferry_stream /*stream*/) override { return 0; }
  std::weak_ptr<void> graph_lifetime(ferry_stream /*stream*/) override { return {}; }

 private:
  const RowKernels* kernels_;
  DeviceTraits traits_;
};

}  // namespace ferry::cpu
