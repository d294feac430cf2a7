// What C++ declares once, and Python reads or is checked against.
#pragma once

#include "errors.h"

namespace ferry::binding {

// Adds the limits, `wire_formats` and `require_fields`.
void bind_declarations(nb::module_& module);

}  // namespace ferry::binding
