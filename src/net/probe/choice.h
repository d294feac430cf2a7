// Which NIC and interface a rank will use, and why. Needs no UCX.
#pragma once

#include <filesystem>
#include <optional>

#include "core/link.h"
#include "net/probe/probe.h"

namespace ferry::net {

struct Choice {
  std::string rdma_port;  // As "mlx5_0:1". Empty for none.
  std::string interface;  // For TCP. Empty if RDMA is required.
  std::string fallback;   // As in LinkTraits.
  std::optional<int> service_level;
  bool gpu_direct = false;  // The kernel lets that NIC reach GPU memory.
};

// Probes the machine, and follows FERRY_TRANSPORT, FERRY_NIC, FERRY_INTERFACE and
// FERRY_SERVICE_LEVEL. Throws if they are bad or cannot be met. Reads sys, dev and proc in `root`.
Choice choose(const LinkNeeds& needs, const std::filesystem::path& root = "/",
              std::chrono::milliseconds timeout = kProbeTimeout);

}  // namespace ferry::net
