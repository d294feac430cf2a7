// The arguments of the kernel that takes a trace's fingerprints. kernels/local/fingerprints.h
// defines them.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

struct FingerprintCall {
  struct Rows {
    Region region;
    RowFormat format;
    Fingerprint fingerprint;
  };

  Plan plan;
  bool planned;      // The plan's tables have been filled in, or marked as a failed dispatch's.
  bool routed_only;  // Tokens that go to no expert are left out.
  int32_t count;     // How many of by_token are in use.
  Rows by_token[2];
  Rows by_slot;  // A tensor in the plan's layout. It has no rows if there is none.
  const float* slot_weights;
  Routing routing;
};

inline int scratch_bytes(const Context& /*context*/, const FingerprintCall& /*call*/) { return 0; }

}  // namespace ferry
