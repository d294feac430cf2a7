#include "net/ucx_log.h"

#include <array>

#include "core/error.h"
#include "core/system.h"

namespace ferry::net::ucx {
namespace {

constexpr size_t kEnough = 400;

thread_local Complaints* innermost = nullptr;

}  // namespace

Complaints::Complaints() : outer_(std::exchange(innermost, this)) {}

Complaints::~Complaints() { innermost = outer_; }

std::string Complaints::aside() const { return heard_.empty() ? "" : " (" + heard_ + ")"; }

LogVerdict Complaints::handle(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                              LogLevel level, const void* /*component*/, const char* format,
                              va_list arguments) {
  if (innermost == nullptr || (level != LogLevel::kError && level != LogLevel::kWarning)) {
    return LogVerdict::kPassOn;
  }
  std::array<char, kEnough> message{};
  va_list copy;
  va_copy(copy, arguments);
  std::vsnprintf(message.data(), message.size(), format, copy);
  va_end(copy);
  std::string& heard = innermost->heard_;
  if (heard.size() < kEnough && heard.find(message.data()) == std::string::npos) {
    heard += text(heard.empty() ? "" : "; ", message.data());
    log_info(text("UCX says: ", message.data()));
  }
  return variable("UCX_LOG_LEVEL").empty() ? LogVerdict::kStop : LogVerdict::kPassOn;
}

}  // namespace ferry::net::ucx
