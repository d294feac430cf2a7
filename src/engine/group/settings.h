// A configuration with its defaults filled in and its limits checked.
#pragma once

#include <algorithm>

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
  int32_t small_batch_is_default = 0;  // A batch is then small up to the crossover too.
  int32_t verify = 0;                  // FERRY_VERIFY.
  int32_t masks = 0;
  int64_t window_bytes = 0;
  int64_t staging_bytes = 0;  // The most memory for large batches, or 0 to follow the window.
  int64_t heap_bytes = 0;     // Rounded up to whole pages.
  int64_t lazy_heap = 0;
  double timeout = 0;

  // Checks everything but the rank and the number of experts, which sizes do not depend on.
  static Settings of(const ferry_config& given);

  [[nodiscard]] const DeviceKind& device_kind() const { return kDeviceKinds.at(device); }
  [[nodiscard]] int buffers() const { return max_in_flight + 1; }
  [[nodiscard]] WindowLayout window() const {
    return WindowLayout::of(ranks, buffers(), window_bytes, scaled_to(kStagingBytes));
  }
  // The most tokens of a batch that counts as small, in a call whose rules have this max_tokens.
  [[nodiscard]] int small_tokens(int max_tokens) const {
    return small_batch > 0 && max_tokens <= kMaxDecodeTokens ? std::max(small_batch, max_tokens)
                                                             : small_batch;
  }
  [[nodiscard]] int64_t window_segment_bytes() const;
  // The window's segment has two parts. The first has the Control and the mailboxes, and stays in
  // place during a sleep. The second has only rows.
  [[nodiscard]] Segment::Range control_pages() const;
  [[nodiscard]] Segment::Range row_pages() const;
  // The part of the heap that has memory from the start.
  [[nodiscard]] Segment::Range first_heap_pages() const {
    return {0, lazy_heap != 0 ? 0 : heap_bytes};
  }

  // The size of each ring of the link, if no rank has more than this many neighbours.
  [[nodiscard]] int64_t ring_bytes(int neighbours) const;

  // Throws unless the staging area has `stages` stages for tokens of this size.
  void require_room_for(int64_t token_bytes, int stages = kStages) const;
  // Throws unless the link's rings can carry tokens of this size in chunks.
  void require_ring_for(int64_t token_bytes, int neighbours) const;
  // The window_bytes with which dispatch and combine both treat this batch as small, under either
  // reduction.
  [[nodiscard]] int64_t window_needed(int64_t tokens, int64_t row_bytes, int topk) const;

 private:
  // Past these sizes, longer rounds and longer rings are no faster.
  static constexpr int64_t kStagingBytes = int64_t{128} << 20;
  static constexpr int64_t kRingsBytes = int64_t{58} << 20;

  // The size of memory that grows with the window up to `enough`, and beyond that only as one
  // buffer's share does, which leaves a way to make room for very large rows.
  [[nodiscard]] int64_t scaled_to(int64_t enough) const {
    const int64_t scaled = std::min(window_bytes, std::max(enough, window_bytes / buffers()));
    return staging_bytes != 0 ? std::min(scaled, staging_bytes) : scaled;
  }
  // Throws unless scaled_to(enough) is at least `bytes`.
  void require_scaled(int64_t token_bytes, int64_t bytes, int64_t enough) const;
  [[nodiscard]] int64_t window_for(int regions, int64_t tokens, int64_t row_bytes, int topk) const;
};

void require_group_size(int ranks);

// Experts for each rank when no placement table says otherwise. Throws past the limit.
int default_experts_per_rank(int num_experts, int ranks);

}  // namespace ferry
