// The host's side of a back end: memory, streams and events. core/primitives.h has the side that
// kernels use.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "core/segment.h"
#include "ferry/types.h"

namespace ferry {

// A point in a stream's work, like a CUDA event.
class Event {
 public:
  virtual ~Event() = default;
  // Moves the event to the end of the work enqueued on `stream` so far.
  virtual void record(ferry_stream stream) = 0;
  // Moves the event behind the work of every stream, which invalidates any capture that is under
  // way. Returns false if the driver cannot do that.
  virtual bool record_all_streams() = 0;
  // Whether the device has passed the event.
  [[nodiscard]] virtual bool query() = 0;
  // Makes later work on `stream` wait for the event, without blocking the host.
  virtual void wait(ferry_stream stream) = 0;
  // Makes the graph that `stream` is capturing wait, at each replay, for the event's latest record.
  virtual void wait_in_replays(ferry_stream /*stream*/) {}
};

// What the engine must know of a kind of device before it has opened one, as for a size query.
struct DeviceKind {
  const char* name;    // As messages and traces spell it.
  int64_t page_bytes;  // Every segment is a multiple of this.
  int64_t default_heap_bytes;
};

// Indexed by FERRY_DEVICE_*. The CPU's page is the largest that common processors use by default.
inline constexpr std::array kDeviceKinds{
    DeviceKind{"cpu", int64_t{64} << 10, int64_t{4} << 30},
    DeviceKind{"cuda", int64_t{2} << 20, int64_t{1} << 30},
};

// How many processors a large batch needs in order to fill the link to the peers. The expert and
// masked layouts have more rows to write or add for each that crosses.
struct DefaultChannels {
  int32_t rank_layout = 1;
  int32_t expert_layout = 1;
};

// The properties of an open device. The engine tests these, and never which back end it has.
struct DeviceTraits {
  int index = -1;         // The GPU's ordinal, or -1 for the CPU. It is only reported.
  int processors = 1;     // The SMs, or the cores that this rank may use.
  int link_gb_per_s = 0;  // What a GPU's link to its peers delivers, each way.
  DefaultChannels default_channels;
  uint64_t identity = 0;         // Equal for ranks that compete for the same processors.
  const char* copy_engine = "";  // The instructions that move rows, as ferry_info names them.
  std::string bus_id;            // The GPU's PCI address, or empty.
  std::string nvlink_domain;     // Names the GPU's NVLink domain if that spans hosts, or is empty.
  // A CTA keeps its processor until it ends, even while it waits. A CPU's threads take turns.
  bool ctas_hold_processors = false;
  // The device's memory is apart from the host's, so kernels reach only pinned host memory.
  bool has_own_memory = false;
  // A caller's allocator returns fresh pages for a large tensor, and each faults when first used.
  bool new_tensors_page_fault = false;
  // The clock that kernels read is the host's Clock.
  bool uses_host_clock = false;
  // A kernel can wake the proxy thread. Where it cannot, the proxy polls for commands.
  bool kernels_wake_proxy = false;
  // When a running kernel is sure to see what a NIC has written to the device's memory.
  enum { kNever, kAfterFlush, kAlways } sees_nic_writes = kNever;
};

class Device {
 public:
  virtual ~Device() = default;
  [[nodiscard]] virtual const DeviceTraits& traits() const = 0;

  // Addresses for device memory that peers can map, whether this rank's or a peer's.
  virtual std::shared_ptr<Segment> reserve(int64_t bytes) = 0;
  // Addresses for device memory that no peer maps, and that a NIC may be able to reach.
  virtual std::shared_ptr<Segment> reserve_for_link(int64_t bytes) { return reserve(bytes); }
  // Gives this device access to a range that another thread's device has committed.
  virtual void enable_access(const Segment& segment, Segment::Range range) = 0;
  // Zeroed host memory that running kernels can read and write at the same address.
  virtual std::shared_ptr<Segment> allocate_pinned(int64_t bytes) = 0;
  // A little device memory that only this rank's kernels use.
  virtual std::shared_ptr<Segment> allocate_private(int64_t bytes) {
    return allocate_host_segment(bytes);
  }

  // Makes this device current on the calling thread while the result lives, for the link's library.
  [[nodiscard]] virtual std::shared_ptr<void> make_current() { return nullptr; }
  // Makes the writes that a NIC has completed visible to a running kernel before any later epoch
  // is.
  virtual void flush_nic_writes() {}
  // Wakes the CTAs that sleep on the queue in Control, after the host has raised an epoch. A GPU's
  // CTAs poll, and need no waking.
  virtual void wake_ctas(std::byte* /*wait_queue*/) {}
  // Holds later work on `stream`, without occupying a processor, until `word` becomes 0. The word
  // is in pinned memory, and is odd until then.
  virtual void wait_for_zero(ferry_stream /*stream*/, const uint64_t& /*word*/) {}

  // These three run on a private stream, and return when they are done.
  virtual void zero(void* device, size_t bytes) = 0;
  virtual void write(void* device, const void* host, size_t bytes) = 0;
  virtual void read(void* host, const void* device, size_t bytes) = 0;
  // The private stream, for work that belongs to no caller.
  [[nodiscard]] virtual ferry_stream own_stream() const = 0;
  virtual void synchronize_all() = 0;

  virtual std::unique_ptr<Event> make_event() = 0;
  // Identifies the graph that `stream` is capturing, or is 0.
  [[nodiscard]] virtual uint64_t capture(ferry_stream stream) = 0;
  // Expires when the graph that `stream` is capturing can no longer run.
  virtual std::weak_ptr<void> graph_lifetime(ferry_stream stream) = 0;
};

}  // namespace ferry
