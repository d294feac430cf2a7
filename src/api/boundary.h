// What every function of the C API does: checks its pointers, and lets no exception out.
#pragma once

#include <algorithm>
#include <string>

#include "core/error.h"
#include "engine/ops/sequencer.h"

namespace ferry::api {

inline thread_local std::string last_error;  // NOLINT(*-avoid-non-const-global-variables)

template <class Body>
ferry_status guarded(const char* name, Body body) noexcept {
  try {
    body();
    return FERRY_OK;
  } catch (const OperationError& error) {
    last_error = error.what();
    return error.status();
  } catch (const Error& error) {
    last_error = text(name, ": ", error.what());
    return error.status();
  } catch (const std::exception& error) {
    last_error = text(name, ": ", error.what());
    return FERRY_ERROR_ENVIRONMENT;
  }
}

template <class T>
T& present(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

// Checks a struct's size tag. A struct may be as short as it was when it was first released. A
// longer one is from a later header, and is accepted as long as it asks for nothing new.
template <class T>
T& sized(T* pointer, const char* name, size_t released_bytes = sizeof(T)) {
  T& value = present(pointer, name);
  require(value.size >= released_bytes && value.size <= 4096, "the size field of ", name, " is ",
          value.size, ", but must be its sizeof, ", sizeof(T));
  if constexpr (std::is_const_v<T>) {
    const auto* bytes = reinterpret_cast<const char*>(pointer);
    require(std::all_of(bytes + std::min(sizeof(T), value.size), bytes + value.size,
                        [](char c) { return c == 0; }),
            name, " sets a field that this version of Ferry lacks");
  }
  return value;
}

}  // namespace ferry::api
