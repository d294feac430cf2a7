// The CUDA back end's memory and streams.
#pragma once

#include "core/device.h"
#include "cuda/driver.h"

namespace ferry::cuda {

class GpuDevice final : public Device {
 public:
  // Copies with TMA where the GPU has it, unless FERRY_CUDA_COPY says otherwise.
  explicit GpuDevice(int index);
  GpuDevice(const GpuDevice&) = delete;
  GpuDevice& operator=(const GpuDevice&) = delete;
  ~GpuDevice() override;

  // Loads a kernel, and lets it have this much dynamic shared memory.
  void load_kernel(const void* kernel, int shared_bytes) const;
  // Turns off what needs sm_90, for kernels that were compiled for sm_80 alone.
  void restrict_to_sm80();

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] bool uses_tma() const { return uses_tma_; }
  // Whether a launch may overlap the end of the kernel before it (programmatic dependent launch).
  [[nodiscard]] bool supports_pdl() const { return supports_pdl_; }
  [[nodiscard]] bool has_clusters() const { return has_clusters_; }
  // Only Hopper has these instructions.
  [[nodiscard]] bool has_wgmma() const { return architecture_ == 90 && has_clusters_; }
  // The most shared memory that one CTA can have.
  [[nodiscard]] int shared_bytes() const { return shared_bytes_; }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  std::shared_ptr<Segment> reserve(int64_t bytes) override;
  std::shared_ptr<Segment> reserve_for_link(int64_t bytes) override;
  void enable_access(const Segment& segment, Segment::Range range) override;
  std::shared_ptr<Segment> allocate_pinned(int64_t bytes) override;
  std::shared_ptr<Segment> allocate_private(int64_t bytes) override;
  [[nodiscard]] std::shared_ptr<void> make_current() override;
  void flush_nic_writes() override;
  void wait_for_zero(ferry_stream stream, const uint64_t& word) override;
  void zero(void* device, size_t bytes) override;
  void write(void* device, const void* host, size_t bytes) override;
  void read(void* host, const void* device, size_t bytes) override;
  [[nodiscard]] ferry_stream own_stream() const override { return stream_; }
  void synchronize_all() override;
  std::unique_ptr<Event> make_event() override;
  [[nodiscard]] uint64_t capture(ferry_stream stream) override;
  std::weak_ptr<void> graph_lifetime(ferry_stream stream) override;

 private:
  void copy(void* to, const void* from, size_t bytes);

  Gpu gpu_;
  DeviceTraits traits_;
  int architecture_ = 0;  // The compute capability, as 90 for 9.0.
  bool uses_tma_ = false;
  bool supports_pdl_ = false;
  bool has_clusters_ = false;
  int shared_bytes_ = 0;
  cudaStream_t stream_ = nullptr;
};

}  // namespace ferry::cuda
