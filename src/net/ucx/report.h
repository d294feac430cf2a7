// Reads what UCX prints about itself. No query tells which lanes carry data.
#pragma once

#include <string>

#include "core/link.h"

namespace ferry::net::ucx {

// From ucp_context_print_info: whether any of its resources is an RDMA transport.
bool offers_rdma(const std::string& context_info);

// From ucp_ep_print_info: the lanes for messages and payloads, without those that only set up the
// connection or keep it alive.
Transport data_lanes(const std::string& endpoint_info);

}  // namespace ferry::net::ucx
