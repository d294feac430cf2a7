// Checks a combine's signals.
#pragma once

#include "engine/protocol/signal_args.h"

namespace ferry {

// The result is all zeros if the call has none. The plan has been checked.
Signals signals_of(const ferry_combine_args& args);

}  // namespace ferry
