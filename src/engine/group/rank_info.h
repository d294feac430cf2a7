// What each rank says of itself in the first all-gather, and what follows from all cards.
#pragma once

#include <span>

#include "core/device.h"
#include "core/error.h"
#include "engine/group/fd_exchange.h"
#include "engine/group/settings.h"

namespace ferry {

// An error in a form that can be shared.
struct ErrorText {
  ErrorText() = default;
  explicit ErrorText(const Error& error);
  // As the error of a rank.
  [[nodiscard]] Error blaming(int64_t rank) const;

  int32_t status = FERRY_OK;
  std::array<char, 508> message{};
};

struct RankInfo {
  uint32_t version = kProtocolVersion;
  int32_t rank = 0;
  Nonce address{};
  uint64_t host = 0;  // Equal for ranks in one network namespace of one machine.
  uint64_t node = 0;  // Equal for ranks that may be able to map each other's memory.
  uint64_t processors_identity = 0;
  int32_t processors = 0;
  int32_t default_channels = 0;
  Settings settings;
  ErrorText failure;

  // `node_id` stands in for FERRY_NODE_ID, unless it is null.
  void describe(const Settings& chosen, const DeviceTraits& device, const char* node_id);
};

// Throws, alike on every rank, unless the cards describe one sound group.
void require_agreement(std::span<const RankInfo> infos);

// How many CTAs an operation gets.
struct CtaBudget {
  int channels;          // For a large batch. The same on all ranks.
  int small_batch_ctas;  // For a small one. At least `channels`.
  int small_channels;    // The least of any rank's `small`, as far as channels go.
  bool dedicated;        // Every CTA has a processor to itself.
  bool paired;           // A large batch may take a GPU's SMs as pairs of neighbours.

  // `device` is this rank's. The ranks have agreed already on the kind of device.
  static CtaBudget of(std::span<const RankInfo> infos, int rank, const DeviceTraits& device);
};

}  // namespace ferry
