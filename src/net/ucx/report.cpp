// Parses the text of UCX's print_info functions. A sample line stands above each parser.
#include "net/ucx/report.h"

#include <algorithm>
#include <iterator>
#include <sstream>

namespace ferry::net::ucx {
namespace {

using Words = std::vector<std::string>;

std::vector<Words> lines_with(const std::string& info, std::string_view mark) {
  std::vector<Words> lines;
  std::istringstream in(info);
  for (std::string line; std::getline(in, line);) {
    if (line.find(mark) == std::string::npos) continue;
    std::istringstream words(line);
    lines.emplace_back(std::istream_iterator<std::string>(words),
                       std::istream_iterator<std::string>());
  }
  return lines;
}

bool is_rdma(std::string_view resource) {
  return std::ranges::any_of(std::initializer_list<const char*>{"rc_", "dc_", "ud_", "srd/"},
                             [&](const char* kind) { return resource.starts_with(kind); });
}

bool carries_data(std::string_view role) {
  return role == "am" || role.starts_with("am_bw#") || role.starts_with("rma_bw#");
}

}  // namespace

// #      resource 0  :  md 0  dev 0  flags -- rc_verbs/mlx5_0:1
bool offers_rdma(const std::string& context_info) {
  return std::ranges::any_of(lines_with(context_info, " resource "),
                             [](const Words& words) { return is_rdma(words.back()); });
}

// #      lane[0]:  2:tcp/eth0.0 md[1]  -> md[1]/tcp/sysdev[255] rma_bw#0 am am_bw#0
Transport data_lanes(const std::string& endpoint_info) {
  Words lanes;
  for (const Words& words : lines_with(endpoint_info, " lane[")) {
    const auto word = std::ranges::find_if(
        words, [](const std::string& each) { return each.find('/') != std::string::npos; });
    if (word == words.end() || std::ranges::none_of(words, carries_data)) continue;
    const size_t start = word->find(':') + 1;
    const std::string lane = word->substr(start, word->rfind('.') - start);
    if (std::ranges::count(lanes, lane) == 0) lanes.push_back(lane);
  }
  if (lanes.empty()) return {.name = "unknown"};
  Transport transport;
  for (const std::string& lane : lanes)
    transport.name += (transport.name.empty() ? "" : ",") + lane;
  transport.rdma = std::ranges::any_of(lanes, is_rdma) &&
                   std::ranges::none_of(lanes, [](auto& lane) { return lane.starts_with("tcp/"); });
  return transport;
}

}  // namespace ferry::net::ucx
