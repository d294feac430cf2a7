// What a trace needs to know of each kind of call.
#pragma once

#include "engine/protocol/fingerprint_args.h"

namespace ferry {

// All but the steps, and the flags that depend on the launch.
Label label_of(const DispatchCall& call);
Label label_of(const CombineCall& call);
Label label_of(const ControlCall& call);

// The fingerprints to take before the send step, and after the receive step.
PrintCall inputs_of(const DispatchCall& call);
PrintCall inputs_of(const CombineCall& call);
PrintCall outputs_of(const DispatchCall& call);
PrintCall outputs_of(const CombineCall& call);

}  // namespace ferry
