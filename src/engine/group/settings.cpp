// Checks a configuration, and computes the sizes of the window and of the link's rings from it.
#include "engine/group/settings.h"

#include <algorithm>

#include "core/error.h"
#include "core/system.h"
#include "engine/group/environment.h"

namespace ferry {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

template <class T>
T chosen(T value, T by_default, T most, const char* name, bool may_be_none = false) {
  if (may_be_none && value == FERRY_NONE) return 0;
  require(value >= 0 && value <= most, name, " is ", value, ", but must be from ",
          may_be_none ? 0 : 1, " to ", most);
  return value == 0 ? by_default : value;
}

// A rank's rings, its own included, divide `ring_shares` buffers' worth of memory among them. Past
// 16 rings they stop shrinking.
int ring_parts(int neighbours) { return std::min(neighbours + 1, 16); }

// Under `exact` a chunk needs room for the row of every top-k slot, though it gets only some.
int ring_shares(int reduction) { return reduction == FERRY_REDUCTION_EXACT ? 6 : 2; }

// How many small batches a share is sized for. The window is allocated before the nodes are known.
// On one node it holds a batch from every rank. Between nodes it holds one from each node, taken to
// have 8 ranks, and also all the rows of a rank's experts, for which 32 batches allow four times
// the mean at top-8.
constexpr int kManyRegions = 32;
int regions_for(int ranks) {
  if (ranks <= 8) return ranks;
  return std::max(kManyRegions, ranks <= kMaxPeers ? ranks : ceil_div(ranks, 8));
}

}  // namespace

void require_group_size(int ranks) {
  require(ranks >= 1 && ranks <= kMaxRanks, "the group has ", ranks,
          " ranks, but must have from 1 to ", kMaxRanks);
}

Settings Settings::of(const ferry_config& given) {
  const ferry_config config = with_environment(given);
  require_group_size(config.ranks);
  require(config.device >= 0 && config.device < std::ssize(kDeviceKinds), "device is ",
          config.device, ", which is no FERRY_DEVICE_*");
  require(config.reduction == FERRY_REDUCTION_FAST || config.reduction == FERRY_REDUCTION_EXACT,
          "reduction is ", config.reduction, ", which is no FERRY_REDUCTION_*");
  require(config.timeout >= 0, "timeout is ", config.timeout, ", but must be positive");
  const DeviceKind& kind = kDeviceKinds.at(config.device);
  const std::string verify = env_var("FERRY_VERIFY");
  require(verify.empty() || verify == "0" || verify == "1", "FERRY_VERIFY is '", verify,
          "', but must be 0 or 1");
  constexpr double kForever = 1e9;  // In seconds. As nanoseconds it still fits the clocks.
  Settings settings{
      .ranks = config.ranks,
      .num_experts = config.num_experts,
      .device = config.device,
      .reduction = config.reduction,
      .num_sms = chosen(config.num_sms, 0, INT32_MAX, "num_sms"),
      .max_in_flight = chosen(config.max_in_flight, 3, kMaxInFlight, "max_in_flight"),
      .small_batch = chosen(config.small_batch, 128, kMaxSmallBatch, "small_batch", true),
      .small_batch_is_default = config.small_batch == 0 ? 1 : 0,
      .verify = verify == "1" ? 1 : 0,
      .masks = config.masks != 0 ? 1 : 0,
      .window_bytes = chosen<int64_t>(config.window_bytes, 0, kMaxMemoryBytes, "window_bytes"),
      .staging_bytes = chosen<int64_t>(config.staging_bytes, 0, kMaxMemoryBytes, "staging_bytes"),
      .heap_bytes = round_up(
          chosen(config.heap_bytes, kind.default_heap_bytes, kMaxMemoryBytes, "heap_bytes", true),
          kind.page_bytes),
      .lazy_heap = config.lazy_heap != 0 ? 1 : 0,
      .timeout = config.timeout == 0 ? 600 : std::min(config.timeout, kForever),
  };
  if (settings.window_bytes != 0) return settings;
  // The default is for DeepSeek-V3's rows. A caller who says nothing of decode may be training, and
  // gets room for kManyRegions batches of 128 tokens whatever the group's size.
  const auto needed = [&](int regions, int tokens) {
    return round_up(settings.window_for(regions, tokens, int64_t{7168} * 2, 8), kMiB);
  };
  const int declared = std::clamp(config.small_batch, 0, kMaxDecodeTokens);
  settings.window_bytes =
      std::max(needed(kManyRegions, 128), needed(regions_for(settings.ranks), declared));
  return settings;
}

int64_t Settings::window_segment_bytes() const {
  return round_up(window().segment_bytes(), device_kind().page_bytes);
}

Segment::Range Settings::control_pages() const {
  return {0, round_up(window().shares_offset, device_kind().page_bytes)};
}

Segment::Range Settings::row_pages() const {
  const int64_t offset = control_pages().end();
  return {offset, window_segment_bytes() - offset};
}

// A ring also carries a small batch, as one message. Under `exact` that has a row for each slot on
// one node, and gets room for four times the mean at top-8.
int64_t Settings::ring_bytes(int neighbours) const {
  const int64_t part = scaled_to(kRingsBytes) / buffers() / ring_parts(neighbours);
  // A caller who limits the staging has sized the window for just its batch. The default window
  // holds more batches than a small group has ranks.
  const int sized_for = ranks <= 8 ? ranks : std::max(neighbours + 1, kManyRegions);
  const int64_t batch =
      window().share_bytes /
      (staging_bytes != 0 ? sized_for : std::max(regions_for(ranks), kManyRegions));
  const int batches =
      reduction == FERRY_REDUCTION_EXACT ? std::clamp(32 / (neighbours + 1), 2, 8) : 1;
  return std::max(part / kCellAlignment * kCellAlignment * ring_shares(reduction),
                  batch / kCellAlignment * kCellAlignment * batches);
}

void Settings::require_scaled(int64_t token_bytes, int64_t bytes, int64_t enough) const {
  require(staging_bytes == 0 || bytes <= staging_bytes, "a token of this shape takes ", token_bytes,
          " bytes of the window, so staging_bytes must be at least ", bytes, ", but it is ",
          staging_bytes);
  require(bytes <= scaled_to(enough), "a token of this shape takes ", token_bytes,
          " bytes of the window, so window_bytes must be at least ",
          bytes <= enough ? bytes : bytes * buffers(), ", but it is ", window_bytes);
}

// A token's bytes are whole cells, so nothing is lost to the rounding of buffers and rings.
void Settings::require_room_for(int64_t token_bytes, int stages) const {
  require_scaled(token_bytes, stages * token_bytes, kStagingBytes);
}

void Settings::require_ring_for(int64_t token_bytes, int neighbours) const {
  const int64_t part =
      round_up(ceil_div<int64_t>(2 * token_bytes, ring_shares(reduction)), kCellAlignment);
  require_scaled(token_bytes, part * ring_parts(neighbours) * buffers(), kRingsBytes);
}

int64_t Settings::window_needed(int64_t tokens, int64_t row_bytes, int topk) const {
  require(tokens >= 0 && tokens <= 1 << 16, "tokens is ", tokens, ", but must be from 0 to 65536");
  require(row_bytes >= 0 && row_bytes <= kMaxRowBytes, "row_bytes is ", row_bytes,
          ", but must be from 0 to ", kMaxRowBytes);
  require(topk >= 1 && topk <= kMaxTopk, "topk is ", topk, ", but must be from 1 to ", kMaxTopk);
  return window_for(regions_for(ranks), tokens, row_bytes, topk);
}

// A share also has a cell for each of a combine's rows.
int64_t Settings::window_for(int regions, int64_t tokens, int64_t row_bytes, int topk) const {
  // A row that is not whole vectors may be data and scales, with padding between them.
  const int64_t cell = cell_bytes(row_bytes, row_bytes % 16 == 0 && verify == 0 ? 0 : 15);
  tokens = std::max<int64_t>(tokens, kOverlappedStages);
  const int64_t region = routes_bytes(tokens, topk + 1) + tokens * cell;
  return buffers() * std::max(regions, topk) * region;
}

int default_experts_per_rank(int num_experts, int ranks) {
  const int most = kMaxPhysicalExperts / ranks * ranks;
  require(num_experts >= 1 && num_experts <= most, "num_experts is ", num_experts,
          ", but must be from 1 to ", most);
  return ceil_div(num_experts, ranks);
}

}  // namespace ferry
