// How many CTAs an operation gets.
#pragma once

#include "engine/group/rank_info.h"

namespace ferry {

// The CTAs of one call.
struct Ctas {
  int large;  // For a large batch. Each is a channel.
  int small;  // For a small batch. It is at least `large`.
};

struct CtaBudget {
  // A large batch's CTAs unless the call names its own. They are the same on all ranks.
  DefaultChannels channels;
  int small_batch_ctas;
  int most;         // The most that a call may name.
  int most_paired;  // A large batch with up to this many may be launched as clusters of two.
  int crossover;    // On one node, the small-batch schedule is the faster up to this many tokens.
  bool dedicated;   // Every CTA has a processor to itself.

  // `device` is this rank's. The ranks have agreed already on the kind of device.
  static CtaBudget of(std::span<const RankInfo> infos, int rank, const DeviceTraits& device);

  // Throws if `num_sms` is negative. If it is 0, the call names none.
  [[nodiscard]] Ctas for_call(int layout, int64_t num_sms) const;
};

}  // namespace ferry
