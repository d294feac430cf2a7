// The settings that a deployment can give in environment variables.
#pragma once

#include "ferry/types.h"

namespace ferry {

// Fills each field that the caller left at zero from its variable, if that is set: FERRY_TIMEOUT
// for `timeout`, and so on. Throws, naming the variable, if its text is no valid value.
ferry_config with_environment(ferry_config config);

}  // namespace ferry
