// What the CUDA driver shows this process. Every build has this, with or without the back end, so
// that one without can say that there are GPUs which it cannot use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ferry::cuda {

// A call that failed.
struct DriverError {
  int code = 0;
  std::string message;  // As "cuInit: no CUDA-capable device is detected (CUDA error 100)".
};

struct GpuFacts {
  int index = 0;
  std::string name;
  std::string bus_id;  // As sysfs spells it.
  int major = 0;
  int minor = 0;
  int64_t memory_bytes = 0;
  bool shares_memory = false;  // By descriptor, as the ranks of a node do.
  bool orders_nic_writes = false;
  bool flushes_nic_writes = false;
  std::vector<int> unreachable;  // The other GPUs whose memory it cannot access.
  std::optional<DriverError> error;
};

struct DriverFacts {
  std::string library;  // Its file. Empty if it does not load.
  int version = 0;      // The latest CUDA that it supports, as 12040.
  std::optional<DriverError> error;
  std::vector<GpuFacts> gpus;
};

// Opens and closes a context on the GPU of that rank of a node, unless it is negative, or on
// `each`.
DriverFacts probe_driver(int local_index, bool each);

}  // namespace ferry::cuda
