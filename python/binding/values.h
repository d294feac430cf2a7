// Reads Python values, with errors that name the argument.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "errors.h"

namespace ferry::binding {

// As UTF-8. A lone surrogate, which a file name or a variable may hold, is escaped.
inline std::string words_of(nb::handle value) {
  const auto encoded = nb::steal<nb::bytes>(
      PyUnicode_AsEncodedString(nb::str(value).ptr(), "utf-8", "backslashreplace"));
  if (!encoded.is_valid()) throw nb::python_error();
  return {encoded.c_str(), encoded.size()};
}

// A short description of a value, however large it is.
inline std::string shown(nb::handle value) {
  constexpr size_t kLongest = 60;
  const std::string whole = words_of(nb::repr(value));
  return whole.size() <= kLongest ? whole : std::string("a ") + nb::inst_name(value).c_str();
}

template <class T>
T integer(nb::handle value, const char* name, T least) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  PyErr_Clear();
  T result = 0;
  if (!index.is_valid() || !nb::try_cast(index, result) || result < least) {
    bad_input(name, " is ", shown(value), ", but must be an integer from ", least, " to ",
              std::numeric_limits<T>::max());
  }
  return result;
}

// Runs `read`, which checks arguments that no peer is waiting on.
template <class Read>
auto local(const char* name, Read read) {
  try {
    return read();
  } catch (const BadInput& error) {
    raise(FERRY_ERROR_USAGE, std::string(name) + ": " + error.what());
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    raise(FERRY_ERROR_USAGE, std::string(name) + ": " + words_of(error.value()));
  }
}

// The position of `value` among `choices`.
inline int32_t choice(nb::handle value, const char* name,
                      std::initializer_list<const char*> choices) {
  if (nb::isinstance<nb::str>(value)) {
    const auto* found = std::ranges::find_if(choices, [&](const char* option) {
      return PyUnicode_CompareWithASCIIString(value.ptr(), option) == 0;
    });
    if (found != choices.end()) return static_cast<int32_t>(found - choices.begin());
  }
  std::string all;
  for (const char* option : choices) all += (all.empty() ? "'" : ", '") + std::string(option) + "'";
  bad_input(name, " is ", shown(value), ", but must be one of ", all);
}

}  // namespace ferry::binding
