// Turns the keyword arguments of Communicator into a ferry_config.
#pragma once

#include "errors.h"

namespace ferry::binding {

// Settings that are missing or None keep their defaults. Throws BadInput.
void read_settings(const nb::dict& settings, ferry_config& config);

}  // namespace ferry::binding
