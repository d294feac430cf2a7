// Divides the processors among the ranks that share them.
#include "engine/group/cta_budget.h"

#include <algorithm>

namespace ferry {
namespace {

int sharers_of(std::span<const RankInfo> infos, const RankInfo& info) {
  return static_cast<int>(
      std::ranges::count(infos, info.processors_identity, &RankInfo::processors_identity));
}

// The processors that a rank has to itself, which may be none.
int processors_of(std::span<const RankInfo> infos, const RankInfo& info) {
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): `info` is one of `infos`.
  return info.processors / sharers_of(infos, info);
}

// CTAs wait for their peers' CTAs, so where each holds its processor, all must be resident at once.
// By default a rank therefore takes half of a GPU at most. If a kernel that waits for peers held
// all of it, another library's kernel that does the same could start first on one rank and not at
// all on another. A GPU that this group's ranks share may have other groups on it too, so there a
// rank takes an eighth.
int ctas_of(std::span<const RankInfo> infos, const RankInfo& info, const DeviceTraits& device,
            int useful) {
  const int wanted = info.settings.num_sms;
  if (!device.ctas_hold_processors)
    return wanted != 0 ? wanted : std::clamp(processors_of(infos, info), 1, useful);
  if (wanted != 0) return std::min(wanted, info.processors);
  const int sharers = sharers_of(infos, info);
  // Between ranks that share it the link is its memory, which keeps any number of SMs busy.
  if (sharers > 1) return std::max(info.processors / std::max(sharers, 8), 1);
  return std::clamp(info.processors / 2, 1, useful);
}

// A small batch saves a GPU some 40 microseconds of signals, and costs one more pass over its rows.
// That pass is the dearer the more ranks share the memory, and the more of them a token goes to.
// benchmarks/sweep.py measures both. A `small_batch` that any rank has set is the limit instead.
int crossover_of(std::span<const RankInfo> infos, const RankInfo& info,
                 const DeviceTraits& device) {
  if (!device.ctas_hold_processors || info.settings.small_batch_is_default == 0) return 0;
  const int sharers = sharers_of(infos, info);
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): `info` is one of `infos`.
  return std::min(8192 / (sharers * sharers), kMaxDecodeTokens);
}

}  // namespace

CtaBudget CtaBudget::of(std::span<const RankInfo> infos, int rank, const DeviceTraits& device) {
  DefaultChannels channels{kMaxChannels, kMaxChannels};
  int crossover = kMaxDecodeTokens;
  for (const RankInfo& info : infos) {
    crossover = std::min(crossover, crossover_of(infos, info, device));
    const auto [rank_layout, expert_layout] = info.default_channels;
    channels = {std::min(channels.rank_layout, ctas_of(infos, info, device, rank_layout)),
                std::min(channels.expert_layout, ctas_of(infos, info, device, expert_layout))};
  }
  const RankInfo& own = infos[rank];
  const int processors = processors_of(infos, own);
  const int small = device.ctas_hold_processors ? ctas_of(infos, own, device, own.processors)
                                                : channels.expert_layout;
  // A cluster of two CTAs needs two free adjacent SMs, which a crowded GPU may lack. Many ranks'
  // clusters also land close together, and then share their path to memory.
  const int most_paired = sharers_of(infos, own) <= 4 ? processors / 2 : 0;
  return {channels,    small,     std::max(small, processors),
          most_paired, crossover, processors >= channels.expert_layout};
}

Ctas CtaBudget::for_call(int layout, int64_t num_sms) const {
  require(num_sms >= 0, "num_sms is ", num_sms, ", but must be positive");
  if (num_sms == 0) {
    return {layout == FERRY_LAYOUT_RANK ? channels.rank_layout : channels.expert_layout,
            small_batch_ctas};
  }
  const int ctas = static_cast<int>(std::min<int64_t>(num_sms, most));
  return {std::min(ctas, kMaxChannels), ctas};
}

}  // namespace ferry
