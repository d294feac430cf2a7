// The tables and counters of an RDMA port.
#include "core/error.h"
#include "net/probe/files.h"
#include "net/probe/survey.h"

namespace ferry::net {
namespace {

namespace fs = std::filesystem;

std::vector<Gid> gids_of(const fs::path& port) {
  std::vector<Gid> gids;
  for (const std::string& index : names_in(port / "gids")) {
    const std::string address = read_file(port / "gids" / index);
    // InfiniBand's unused entries keep the subnet's prefix.
    if (address.empty() || address.ends_with("0000:0000:0000:0000")) continue;
    gids.push_back({.index = leading_number<int>(index).value_or(0),
                    .address = address,
                    .type = read_file(port / "gid_attrs/types" / index),
                    .interface = read_file(port / "gid_attrs/ndevs" / index)});
  }
  return gids;
}

std::vector<int> partition_keys_of(const fs::path& port) {
  std::vector<int> keys;
  for (const std::string& index : names_in(port / "pkeys")) {
    keys.push_back(number_after<int>(read_file(port / "pkeys" / index), "0x", 16).value_or(0));
  }
  while (keys.size() > 1 && keys.back() == 0) keys.pop_back();
  return keys;
}

}  // namespace

PortDetails survey_port(const fs::path& root, const std::string& device, int port) {
  const fs::path folder = root / "sys/class/infiniband" / device / "ports" / text(port);
  const fs::path counters = folder / "hw_counters";
  return {.gids = gids_of(folder),
          .subnet_manager_lid = read_file(folder / "sm_lid"),
          .partition_keys = partition_keys_of(folder),
          .sequence_errors = leading_number(read_file(counters / "packet_seq_err")),
          .ack_timeouts = leading_number(read_file(counters / "local_ack_timeout_err"))};
}

std::string survey_verbs_number(const fs::path& root, const RdmaDevice& device) {
  if (device.node.empty()) return "";
  return read_file(root / "sys/class/infiniband_verbs" / fs::path(device.node).filename() / "dev");
}

}  // namespace ferry::net
