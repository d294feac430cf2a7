// UCX prints the cause of a failure to stdout and returns only a status. This catches the cause.
#pragma once

#include <string>

#include "net/ucx/abi.h"

namespace ferry::net::ucx {

// While one exists, the errors and warnings that UCX logs on this thread go to it, and to Ferry's
// log. UCX prints them as well if UCX_LOG_LEVEL is set. Other users of UCX see no change.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();

  // The first few messages, as " (one; another)". It is empty if there were none.
  [[nodiscard]] std::string as_suffix() const;

  // The LogHandler that is installed in UCX.
  static LogAction handle(const char* file, unsigned line, const char* function, LogLevel level,
                          const void* component, const char* format, va_list arguments);

 private:
  LogCapture* outer_;
  std::string captured_;
};

}  // namespace ferry::net::ucx
