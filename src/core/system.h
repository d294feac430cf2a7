// Small pieces of the operating system: descriptors, environment variables, the clock and the log.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace ferry {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();
  [[nodiscard]] int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// Returns `result`, or throws an environment error with errno's text if it is negative.
int64_t check_system(int64_t result, std::string_view doing);

// An environment variable's value, or "".
std::string env_var(const char* name);

// The log goes to stderr. `log_info` prints only when FERRY_LOG is `info`, and `log_warning_once`
// prints once for each `cause`.
bool logs_info();
void log_info(std::string_view message);
void log_warning(std::string_view message);
void log_warning_once(const std::string& cause, std::string_view message);

using Clock = std::chrono::steady_clock;

inline Clock::time_point deadline_after(double seconds) {
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

inline int64_t nanoseconds_of(Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

// The FNV-1a hash. It tells apart things that should be equal, and protects no secret.
uint64_t hash_bytes(const void* data, size_t bytes);

// Tells the processor that this thread is spinning.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace ferry
