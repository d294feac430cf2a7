// Fills in a RankInfo, and compares all ranks'.
#include "engine/group/rank_info.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

namespace ferry {

ErrorText::ErrorText(const Error& error) : status(error.status()) {
  std::string_view(error.what()).copy(message.data(), message.size() - 1);
}

Error ErrorText::blaming(int64_t rank) const {
  const bool known = status >= FERRY_ERROR_USAGE && status <= FERRY_ERROR_ENVIRONMENT;
  return {known ? static_cast<ferry_status>(status) : FERRY_ERROR_PEER,
          text("rank ", rank, ": ",
               std::string_view(message.data(), ::strnlen(message.data(), message.size())))};
}

void RankInfo::describe(const Settings& chosen, const DeviceTraits& device, const char* node_id) {
  const auto identify = [](const auto&... parts) {
    const std::string all = text(parts...);
    return hash_bytes(all.data(), all.size());
  };
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};  // Abstract sockets do not cross network namespaces.
  ::stat("/proc/self/ns/net", &network);
  host = identify(boot, " ", network.st_ino);
  node = identify(host, " ", ::geteuid(), " ",
                  node_id != nullptr ? node_id : env_var("FERRY_NODE_ID"));
  nvlink_domain = device.nvlink_domain.empty() ? 0 : identify(device.nvlink_domain);
  processors_identity = identify(boot, " ", device.identity);
  processors = device.processors;
  default_channels = device.default_channels;
  settings = chosen;
}

void require_agreement(std::span<const RankInfo> infos) {
  const int ranks = static_cast<int>(infos.size());
  for (int p = 0; p < ranks; ++p) {
    require(infos[p].version == kProtocolVersion, "rank ", p, " speaks protocol ", infos[p].version,
            " and this rank ", kProtocolVersion, "; install the same Ferry everywhere");
    if (infos[p].failure.status != FERRY_OK) throw infos[p].failure.blaming(p);
  }
  for (int p = 0; p < ranks; ++p) {
    require(infos[p].rank == p, "rank ", p, " of the group calls itself rank ", infos[p].rank);
    const Settings& first = infos[0].settings;
    const Settings& other = infos[p].settings;
    const auto same = [p](const char* name, auto at_first, auto at_other) {
      require(at_first == at_other, name, " is ", at_other, " on rank ", p, " but ", at_first,
              " on rank 0; it must be the same on every rank");
    };
    const auto device = [](const Settings& s) -> std::string_view { return s.device_kind().name; };
    const auto reduction = [](const Settings& s) -> std::string_view {
      return s.reduction == FERRY_REDUCTION_EXACT ? "exact" : "fast";
    };
    same("the group's size", first.ranks, other.ranks);
    same("num_experts", first.num_experts, other.num_experts);
    same("device", device(first), device(other));
    same("reduction", reduction(first), reduction(other));
    same("max_in_flight", first.max_in_flight, other.max_in_flight);
    same("masks", first.masks, other.masks);
    same("FERRY_VERIFY", first.verify, other.verify);
    same("small_batch", first.small_batch, other.small_batch);
    same("staging_bytes", first.staging_bytes, other.staging_bytes);
    // This comes last, since its default follows from the others.
    same("window_bytes", first.window_bytes, other.window_bytes);
  }
}

void announce_unused_nvlink(std::span<const RankInfo> infos, int rank) {
  for (const RankInfo& first : infos.first(rank + 1)) {
    if (first.nvlink_domain == 0) continue;
    const auto other = std::ranges::find_if(infos, [&](const RankInfo& info) {
      return info.nvlink_domain == first.nvlink_domain && info.host != first.host;
    });
    if (other == infos.end()) continue;
    if (first.rank != rank) return;
    return log_warning_once(
        "nvlink_domain",
        text("NVLink joins the GPUs of ranks ", rank, " and ", other->rank,
             ", but they are on different hosts, and Ferry uses NVLink only within a host. ",
             "The NICs carry the rows between hosts. For NVLink's speed, keep each group on one "
             "host"));
  }
}

}  // namespace ferry
