#include "net/ucx/log.h"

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
  const std::string_view said = message.data();
  // Ferry's settings serve several releases and kinds of NIC, so some are always left unused.
  const bool expected =
      said.starts_with("invalid configuration") || said.starts_with("transport 'srd' is not");
  if (!expected && heard.size() < kEnough && heard.find(said) == std::string::npos) {
    heard += text(heard.empty() ? "" : "; ", said);
    log_info(text("UCX says: ", said));
  }
  return variable("UCX_LOG_LEVEL").empty() ? LogVerdict::kStop : LogVerdict::kPassOn;
}

}  // namespace ferry::net::ucx
