// Chooses the nearest RDMA port that works, and an interface for TCP.
#include "net/probe/choice.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "core/error.h"
#include "core/system.h"
#include "net/probe/choice_obstacles.h"
#include "net/probe/files.h"
#include "net/probe/probe.h"

namespace ferry::net {
namespace {

namespace fs = std::filesystem;

struct Candidate {
  std::string name;
  RdmaDevice device;
  RdmaPort port;
};

std::string device_of(const std::string& port) { return port.substr(0, port.rfind(':')); }

std::optional<int> wanted_service_level() {
  const std::string value = env_var("FERRY_SERVICE_LEVEL");
  if (value.empty()) return std::nullopt;
  const int level = leading_number<int>(value).value_or(-1);
  require(level >= 0 && level <= 15 && text(level) == value, "FERRY_SERVICE_LEVEL is '", value,
          "', but must be a number from 0 to 15");
  return level;
}

std::vector<std::string> wanted_ports(const fs::path& root) {
  std::vector<std::string> ports = list_rdma_ports(root);
  const std::string value = env_var("FERRY_NIC");
  if (value.empty()) return ports;
  const std::vector<std::string> names = split(value, ", ");
  const auto covers = [](const std::string& name, const std::string& port) {
    return name == port || name == device_of(port);
  };
  for (const std::string& name : names.empty() ? std::vector{value} : names) {
    require(std::ranges::any_of(ports, [&](const auto& port) { return covers(name, port); }),
            "FERRY_NIC names '", name, "', which is no RDMA device or port here. This machine has ",
            listing(ports));
  }
  std::erase_if(ports, [&](const std::string& port) {
    return std::ranges::none_of(names, [&](const auto& name) { return covers(name, port); });
  });
  return ports;
}

// Empty if none reaches the other nodes.
std::string choose_interface(const fs::path& root, bool one_host) {
  std::vector<Interface> interfaces = probe_interfaces(root);
  if (const std::string wanted = env_var("FERRY_INTERFACE"); !wanted.empty()) {
    std::vector<std::string> names(interfaces.size());
    std::ranges::transform(interfaces, names.begin(), &Interface::name);
    const auto found = std::ranges::find(interfaces, wanted, &Interface::name);
    require(found != interfaces.end(), "FERRY_INTERFACE is '", wanted,
            "', which is no interface here. This machine has ", listing(names));
    if (!found->up || !found->addressed) {
      blame_environment("FERRY_INTERFACE is '", wanted, "', which ",
                        found->up ? "has no IP address. Give it one" : "is down. Bring it up",
                        ", or name another");
    }
    return wanted;
  }
  std::erase_if(interfaces, [&](const Interface& interface) {
    return !interface.up || !interface.addressed || (interface.loopback && !one_host);
  });
  // Of equals the first wins, so that like hosts meet on one subnet. A bridge without the default
  // route most often leads only to this host's containers or guests.
  const auto best = std::ranges::min_element(interfaces, {}, [](const Interface& interface) {
    return std::tuple(!interface.loopback, !interface.ipoib,
                      interface.default_route_metric.value_or(INT64_MAX), interface.bridge);
  });
  return best == interfaces.end() ? "" : best->name;
}

std::vector<Candidate> working_ports(const fs::path& root, const std::vector<std::string>& wanted,
                                     std::chrono::milliseconds timeout, std::vector<Skip>& skips) {
  std::vector<std::string> names;
  for (const std::string& port : wanted) {
    if (names.empty() || names.back() != device_of(port)) names.push_back(device_of(port));
  }
  std::vector<Candidate> working;
  const auto passes = [&](const std::string& what, const std::string& why) {
    if (why.empty()) return true;
    log_info(text("skipping ", what, ": ", why));
    skips.push_back({what, why});
    return false;
  };
  for (const RdmaDevice& device : probe_rdma_devices(root, names, timeout)) {
    if (!passes(device.name, obstacle(device))) continue;
    for (const RdmaPort& port : device.ports) {
      const std::string name = text(device.name, ":", port.number);
      if (std::ranges::count(wanted, name) != 0 && passes(name, obstacle(device, port))) {
        working.push_back({name, device, port});
      }
    }
  }
  return working;
}

// Ports of different link layers cannot reach each other, so all ranks must settle on one. The one
// with the most bandwidth is the compute fabric, and the other serves storage or management.
void keep_one_link_layer(std::vector<Candidate>& candidates) {
  std::map<std::string, double> gigabits;
  for (const Candidate& one : candidates) gigabits[one.port.link_layer] += one.port.gigabits;
  const std::string kept = std::ranges::max_element(gigabits, {}, [](const auto& layer) {
                             return std::pair(layer.second, layer.first == "InfiniBand");
                           })->first;
  std::erase_if(candidates, [&](const Candidate& one) {
    if (one.port.link_layer == kept) return false;
    log_info(text("skipping ", one.name, ": its link layer is ", one.port.link_layer,
                  ", and most of the bandwidth here is on another. FERRY_NIC can choose it"));
    return true;
  });
}

Candidate nearest(std::vector<Candidate> candidates, const Locality& here, int local_index) {
  const auto merit = [&](const Candidate& candidate) {
    const Locality& there = candidate.device.locality;
    const auto shared_bridges =
        std::ranges::mismatch(here.pci_path, there.pci_path).in1 - here.pci_path.begin();
    return std::tuple(shared_bridges, here.numa_node >= 0 && here.numa_node == there.numa_node,
                      candidate.port.gigabits);
  };
  const auto best = merit(*std::ranges::max_element(candidates, {}, merit));
  std::erase_if(candidates, [&](const Candidate& candidate) { return merit(candidate) < best; });
  return candidates[local_index % candidates.size()];
}

bool reaches_gpu_memory(const RdmaDevice& device, const GpuDirect& gpu) {
  if (device.locality.pci_path.empty()) return false;
  return (device.efa ? gpu.efa_peermem : gpu.peermem) || (device.dma_buf && gpu.dma_buf);
}

// Sets either `rdma_port` or `fallback`.
void choose_rdma(const LinkNeeds& needs, const fs::path& root,
                 const std::vector<std::string>& wanted, std::chrono::milliseconds timeout,
                 Choice& choice) {
  if (wanted.empty()) {
    choice.fallback =
        "no RDMA device is listed in /sys/class/infiniband. Load the NIC's driver or give the "
        "container the device, or set FERRY_TRANSPORT=tcp if there is none";
    return;
  }
  std::vector<Skip> skips;
  std::vector<Candidate> candidates = working_ports(root, wanted, timeout, skips);
  const std::string memlock = obstacle(probe_locked_memory(root), needs.locked_bytes);
  if (!memlock.empty()) log_info(text("skipping every RDMA device: ", memlock));
  if (candidates.empty()) {
    // A container that lacks the device mostly lacks the limit too, and one restart can mend both.
    if (!memlock.empty()) skips.push_back({"", memlock});
    choice.fallback = summarize(skips);
    return;
  }
  choice.fallback = memlock;
  if (!memlock.empty()) return;

  keep_one_link_layer(candidates);
  const Locality here = needs.gpu_bus_id.empty() ? probe_process_locality(root)
                                                 : probe_gpu_locality(root, needs.gpu_bus_id);
  const Candidate chosen = nearest(std::move(candidates), here, needs.local_index);
  choice.rdma_port = chosen.name;
  choice.gpu_direct = reaches_gpu_memory(chosen.device, probe_gpu_direct(root));
  log_info(text("local rank ", needs.local_index, " chooses ", chosen.name, " (",
                chosen.device.efa ? "EFA" : chosen.port.link_layer, ", ", chosen.port.gigabits,
                " Gb/s, ", choice.gpu_direct ? "with" : "without", " GPUDirect)"));
}

}  // namespace

Choice choose(const LinkNeeds& needs, const fs::path& root, std::chrono::milliseconds timeout) {
  const std::string transport = env_var("FERRY_TRANSPORT");
  require(transport.empty() || transport == "auto" || transport == "rdma" || transport == "tcp",
          "FERRY_TRANSPORT is '", transport, "', but must be auto, rdma or tcp");
  Choice choice;
  choice.service_level = wanted_service_level();
  const std::vector<std::string> ports = wanted_ports(root);
  // An interface is chosen even where RDMA works, for the peers that have none.
  choice.interface = choose_interface(root, needs.one_host);
  if (transport != "tcp") choose_rdma(needs, root, ports, timeout, choice);

  if (transport == "rdma") {
    if (choice.rdma_port.empty()) {
      blame_environment("FERRY_TRANSPORT is rdma, but RDMA cannot be used: ", choice.fallback);
    }
    choice.interface.clear();
  } else if (choice.rdma_port.empty() && choice.interface.empty()) {
    blame_environment(
        "no network interface", needs.one_host ? "" : " but loopback",
        " is up with an IP address, so TCP cannot reach the other nodes. Bring one up",
        choice.fallback.empty() ? "" : ". RDMA cannot be used either: ", choice.fallback);
  }
  return choice;
}

}  // namespace ferry::net
