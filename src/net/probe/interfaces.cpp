// The IP interfaces of this network namespace.
#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <netinet/in.h>

#include <algorithm>
#include <map>
#include <memory>

#include "net/probe/files.h"
#include "net/probe/probe.h"

namespace ferry::net {
namespace {

namespace fs = std::filesystem;

using Interfaces = std::map<std::string, Interface, decltype(&naturally_before)>;

// False where a sandbox forbids netlink.
bool ask_kernel(Interfaces& interfaces) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return false;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    // The label of a further address, such as eth0:1, is no interface.
    if (std::string_view(entry->ifa_name).find(':') != std::string_view::npos) continue;
    Interface& interface = interfaces[entry->ifa_name];
    interface.up = (entry->ifa_flags & IFF_UP) != 0 && (entry->ifa_flags & IFF_RUNNING) != 0;
    interface.loopback = (entry->ifa_flags & IFF_LOOPBACK) != 0;
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    const auto* six = reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr);
    interface.addressed |=
        family == AF_INET || (family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&six->sin6_addr));
  }
  return true;
}

// No file lists IPv4 addresses by interface, so a route through one stands for its address.
void read_files(const fs::path& root, Interfaces& interfaces) {
  const auto routes = read_table(root / "proc/net/route", 1);
  const auto addresses = read_table(root / "proc/net/if_inet6", 6);
  for (const std::string& name : names_in(root / "sys/class/net")) {
    const fs::path folder = root / "sys/class/net" / name;
    const std::string state = read_file(folder / "operstate");
    if (state.empty()) continue;
    Interface& interface = interfaces[name];
    interface.up = state == "up" || state == "unknown";
    interface.loopback = leading_number(read_file(folder / "type")) == ARPHRD_LOOPBACK;
    interface.addressed =
        interface.loopback ||
        std::ranges::any_of(routes, [&](const auto& row) { return row[0] == name; }) ||
        std::ranges::any_of(addresses, [&](const auto& row) {
          return row[5] == name && !row[0].starts_with("fe80");
        });
  }
}

void mark_default_routes(const fs::path& root, Interfaces& interfaces) {
  const auto mark = [&](const std::string& name, const std::string& flags, int64_t metric) {
    const auto found = interfaces.find(name);
    if (found == interfaces.end()) return;
    if ((leading_number(flags, 16).value_or(0) & (RTF_UP | RTF_REJECT)) != RTF_UP) return;
    std::optional<int64_t>& least = found->second.default_route_metric;
    least = std::min(least.value_or(metric), metric);
  };
  for (const auto& row : read_table(root / "proc/net/route", 8)) {
    if (row[7] == "00000000") mark(row[0], row[3], leading_number(row[6]).value_or(0));
  }
  constexpr int64_t kAfterIpv4 = int64_t{1} << 32;
  for (const auto& row : read_table(root / "proc/net/ipv6_route", 10)) {
    if (row[1] == "00") mark(row[9], row[8], kAfterIpv4 + leading_number(row[5], 16).value_or(0));
  }
}

}  // namespace

std::vector<Interface> probe_interfaces(const fs::path& root) {
  Interfaces interfaces(naturally_before);
  if (root != "/" || !ask_kernel(interfaces)) read_files(root, interfaces);
  mark_default_routes(root, interfaces);
  std::vector<Interface> listed;
  for (auto& [name, interface] : interfaces) {
    const fs::path folder = root / "sys/class/net" / name;
    interface.name = name;
    interface.ipoib = leading_number(read_file(folder / "type")) == ARPHRD_INFINIBAND;
    interface.bridge = is_there(folder / "bridge");
    listed.push_back(interface);
  }
  return listed;
}

}  // namespace ferry::net
