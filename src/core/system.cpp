// The out-of-line parts of core/system.h: system errors, the environment, the log and the hash.
#include "core/system.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <system_error>

#include "core/error.h"

namespace ferry {

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

int64_t check_system(int64_t result, std::string_view doing) {
  if (result >= 0) return result;
  const int code = errno;
  blame_environment("cannot ", doing, ": ", std::generic_category().message(code),
                    code == EMFILE ? ". Raise the limit on open files (ulimit -n)" : "");
}

std::string env_var(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Ferry sets none.
  return value != nullptr ? value : "";
}

bool logs_info() { return env_var("FERRY_LOG") == "info"; }

void log_info(std::string_view message) {
  if (logs_info()) std::fputs(text("ferry: ", message, "\n").c_str(), stderr);
}

void log_warning(std::string_view message) {
  std::fputs(text("ferry: warning: ", message, "\n").c_str(), stderr);
}

void log_warning_once(const std::string& cause, std::string_view message) {
  static std::mutex mutex;
  static std::set<std::string> causes;
  const std::scoped_lock lock(mutex);
  if (causes.insert(cause).second) log_warning(message);
}

uint64_t hash_bytes(const void* data, size_t bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t i = 0; i < bytes; ++i) {
    hash = (hash ^ static_cast<const unsigned char*>(data)[i]) * 0x100000001b3;
  }
  return hash;
}

}  // namespace ferry
