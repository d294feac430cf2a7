// A configuration with its defaults filled in and its limits checked.
#pragma once

#include "core/device.h"
#include "engine/protocol/window.h"
#include "ferry/types.h"

namespace ferry {

struct Settings {
  int32_t ranks = 1;
  int32_t num_experts = 0;
  int32_t device = FERRY_DEVICE_CPU;
  int32_t reduction = FERRY_REDUCTION_FAST;
  int32_t num_sms = 0;  // 0 leaves the choice to the back end.
  int32_t max_in_flight = 0;
  int32_t small_batch = 0;
  int32_t verify = 0;  // FERRY_VERIFY.
  int64_t window_bytes = 0;
  int64_t heap_bytes = 0;  // Rounded up to whole pages.
  double timeout = 0;

  // Checks everything but the rank and the number of experts, which sizes do not depend on.
  static Settings of(const ferry_config& config);

  [[nodiscard]] const DeviceKind& device_kind() const { return kDeviceKinds.at(device); }
  [[nodiscard]] int buffers() const { return max_in_flight + 1; }
  [[nodiscard]] WindowLayout window() const {
    return WindowLayout::of(ranks, buffers(), window_bytes);
  }
  [[nodiscard]] int64_t window_segment_bytes() const;

  // The size of each ring of the link, if no rank has more than this many neighbours.
  [[nodiscard]] int64_t ring_bytes(int neighbours) const;

  // Throws unless the window can carry tokens of this size in rounds.
  void require_room_for(int64_t token_bytes) const;
  // Throws unless the link's rings can carry tokens of this size in chunks.
  void require_ring_for(int64_t token_bytes, int neighbours) const;
  // The window_bytes with which dispatch and combine both treat this batch as small, under either
  // reduction.
  [[nodiscard]] int64_t window_needed(int64_t tokens, int64_t row_bytes, int topk) const;
};

void require_group_size(int ranks);

// Experts for each rank when no placement table says otherwise. Throws past the limit.
int default_experts_per_rank(int num_experts, int ranks);

}  // namespace ferry
