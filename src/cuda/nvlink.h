// What joins a GPU to its peers.
#pragma once

#include <string>

namespace ferry::cuda {

// The gigabytes a second that the GPU at this PCI address can send to its peers. `major` is its
// compute capability's.
int link_gb_per_s(const std::string& bus_id, int major);

}  // namespace ferry::cuda
