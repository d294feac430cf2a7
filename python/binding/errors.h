// Turns the C API's statuses into Python's exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <sstream>
#include <stdexcept>
#include <string>

#include "ferry/ferry.h"

namespace ferry::binding {

namespace nb = nanobind;

// Thrown for an argument that the binding cannot pass to the C API. In a collective call it is
// caught and handed to ferry_refuse, so that the peers raise too.
class BadInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void bad_input(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  throw BadInput(out.str());
}

[[noreturn]] inline void raise(ferry_status status, const std::string& message) {
  const char* name = status == FERRY_ERROR_USAGE         ? "UsageError"
                     : status == FERRY_ERROR_CORRUPTION  ? "CorruptionError"
                     : status == FERRY_ERROR_LEFT_OUT    ? "LeftOutError"
                     : status == FERRY_ERROR_ENVIRONMENT ? "EnvironmentError"
                                                         : "PeerError";
  const nb::object type = nb::module_::import_("ferry_ep.errors").attr(name);
  // A peer's message may have been cut in the middle of a character.
  const nb::object text = nb::steal(
      PyUnicode_DecodeUTF8(message.data(), static_cast<Py_ssize_t>(message.size()), "replace"));
  PyErr_SetObject(type.ptr(), text.ptr());
  throw nb::python_error();
}

inline void raise_unless_ok(ferry_status status) {
  if (status != FERRY_OK) raise(status, ferry_last_error());
}

}  // namespace ferry::binding
