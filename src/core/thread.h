// Starts Ferry's own threads.
#pragma once

#include <system_error>
#include <thread>
#include <utility>

#include "core/error.h"

namespace ferry {

// Throws Error on failure, because that is the only exception that a rank passes on to the others.
template <class... Arguments>
std::thread start_thread(Arguments&&... arguments) {
  try {
    return std::thread(std::forward<Arguments>(arguments)...);
  } catch (const std::system_error& error) {
    blame_environment("cannot start a thread: ", error.code().message(),
                      ". Raise the limit on processes (ulimit -u, or the container's pids limit)");
  }
}

}  // namespace ferry
