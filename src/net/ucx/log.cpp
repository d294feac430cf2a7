// The log handler that Ferry installs in UCX.
#include "net/ucx/log.h"

#include <array>

#include "core/error.h"
#include "core/system.h"

namespace ferry::net::ucx {
namespace {

constexpr size_t kEnough = 400;

thread_local LogCapture* innermost = nullptr;

}  // namespace

LogCapture::LogCapture() : outer_(std::exchange(innermost, this)) {}

LogCapture::~LogCapture() { innermost = outer_; }

std::string LogCapture::as_suffix() const {
  return captured_.empty() ? "" : " (" + captured_ + ")";
}

LogAction LogCapture::handle(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                             LogLevel level, const void* /*component*/, const char* format,
                             va_list arguments) {
  if (innermost == nullptr || (level != LogLevel::kError && level != LogLevel::kWarning)) {
    return LogAction::kPassOn;
  }
  std::array<char, kEnough> message{};
  va_list copy;
  va_copy(copy, arguments);
  std::vsnprintf(message.data(), message.size(), format, copy);
  va_end(copy);
  std::string& captured = innermost->captured_;
  const std::string_view said = message.data();
  // Ferry's settings serve several releases and kinds of NIC, so some are always left unused.
  const bool expected =
      said.starts_with("invalid configuration") || said.starts_with("transport 'srd' is not");
  if (!expected && captured.size() < kEnough && captured.find(said) == std::string::npos) {
    captured += text(captured.empty() ? "" : "; ", said);
    log_info(text("UCX says: ", said));
  }
  return env_var("UCX_LOG_LEVEL").empty() ? LogAction::kStop : LogAction::kPassOn;
}

}  // namespace ferry::net::ucx
