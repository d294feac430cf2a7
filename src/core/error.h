// The one exception type. The C API turns it into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "ferry/types.h"

namespace ferry {

class Error : public std::runtime_error {
 public:
  Error(ferry_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] ferry_status status() const { return status_; }

 private:
  ferry_status status_;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class... Parts>
void require(bool holds, const Parts&... otherwise) {
  if (!holds) [[unlikely]] {
    throw Error(FERRY_ERROR_USAGE, text(otherwise...));
  }
}

template <class... Parts>
[[noreturn]] void blame_environment(const Parts&... parts) {
  throw Error(FERRY_ERROR_ENVIRONMENT, text(parts...));
}

}  // namespace ferry
