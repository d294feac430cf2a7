// Reads Python values, with errors that name the argument.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <span>

#include "errors.h"

namespace ferry::binding {

// These are in the order of FERRY_LAYOUT_*.
inline constexpr std::array kLayoutNames{"expert", "rank", "masked"};

// Python's str() of a value, as UTF-8. A lone surrogate, which a file name or a variable may hold,
// is escaped.
inline std::string text_of(nb::handle value) {
  const auto encoded = nb::steal<nb::bytes>(
      PyUnicode_AsEncodedString(nb::str(value).ptr(), "utf-8", "backslashreplace"));
  if (!encoded.is_valid()) throw nb::python_error();
  return {encoded.c_str(), encoded.size()};
}

// A short description of a value, however large it is.
inline std::string short_repr(nb::handle value) {
  constexpr size_t kLongest = 60;
  const std::string whole = text_of(nb::repr(value));
  return whole.size() <= kLongest ? whole : std::string("a ") + nb::inst_name(value).c_str();
}

// Python's bool() of a value.
inline bool truth(nb::handle value) {
  const int result = PyObject_IsTrue(value.ptr());
  if (result < 0) throw nb::python_error();
  return result != 0;
}

// Takes whatever has `__index__`, such as a NumPy integer.
template <class T>
T integer(nb::handle value, const char* name, T least, T most = std::numeric_limits<T>::max()) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  PyErr_Clear();
  T result = 0;
  if (!index.is_valid() || !nb::try_cast(index, result) || result < least || result > most) {
    bad_input(name, " is ", short_repr(value), ", but must be an integer from ", least, " to ",
              most);
  }
  return result;
}

// Runs `read`, which checks the arguments of a call that no peer waits for. If one is bad, this
// rank alone raises a UsageError.
template <class Read>
auto read_or_raise(const char* name, Read read) {
  try {
    return read();
  } catch (const BadInput& error) {
    raise(FERRY_ERROR_USAGE, std::string(name) + ": " + error.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    raise(FERRY_ERROR_USAGE, std::string(name) + ": " + text_of(error.value()));
  }
}

// The position of `value` among `choices`.
inline int32_t choice(nb::handle value, const char* name, std::span<const char* const> choices) {
  if (nb::isinstance<nb::str>(value)) {
    const auto found = std::ranges::find_if(choices, [&](const char* option) {
      return PyUnicode_CompareWithASCIIString(value.ptr(), option) == 0;
    });
    if (found != choices.end()) return static_cast<int32_t>(found - choices.begin());
  }
  std::string all;
  for (const char* option : choices) all += (all.empty() ? "'" : ", '") + std::string(option) + "'";
  bad_input(name, " is ", short_repr(value), ", but must be one of ", all);
}

}  // namespace ferry::binding
