// What a trace needs to know of each kind of call.
#pragma once

#include "engine/protocol/fingerprint_args.h"

namespace ferry {

// A launch's label, but for the operation, the phases and the flags that depend on the launch.
LaunchLabel label_of(const DispatchCall& call);
LaunchLabel label_of(const CombineCall& call);
LaunchLabel label_of(const ControlCall& call);

// The fingerprints to take before the send phase, and after the receive phase.
FingerprintCall inputs_of(const DispatchCall& call);
FingerprintCall inputs_of(const CombineCall& call);
FingerprintCall outputs_of(const DispatchCall& call);
FingerprintCall outputs_of(const CombineCall& call);

}  // namespace ferry
