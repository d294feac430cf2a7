#include "engine/group/environment.h"

#include <charconv>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/limits.h"
#include "core/system.h"

namespace ferry {
namespace {

struct Range {
  int64_t least;  // A setting that may be 0 stores it as FERRY_NONE.
  int64_t most;
  bool is_bytes = false;
};

// What a suffix multiplies by, or 0 if it is none of K, M, G and T, with or without "iB".
int64_t unit_of(std::string_view suffix) {
  if (suffix.size() == 3 && suffix.ends_with("iB")) suffix.remove_suffix(2);
  const size_t power = std::string_view("KMGT").find(suffix);
  return suffix.size() != 1 || power == std::string_view::npos ? 0 : int64_t{1024} << (10 * power);
}

template <class T>
void read_count(const char* name, Range range, T& field) {
  const std::string given = env_var(name);
  if (field != 0 || given.empty()) return;
  int64_t count = 0;
  const char* end = given.data() + given.size();
  const auto [rest, error] = std::from_chars(given.data(), end, count);
  int64_t unit = 1;
  if (rest != end) unit = range.is_bytes ? unit_of({rest, end}) : 0;
  const bool valid = error == std::errc{} && unit != 0 && count >= range.least;
  if (range.is_bytes) {
    require(valid && count <= range.most / unit, name, " is '", given, "', but must be from ",
            range.least, " to ", range.most >> 40, "T bytes, written like 536870912, 512M or 2GiB");
  } else {
    require(valid && count <= range.most, name, " is '", given,
            "', but must be a whole number from ", range.least, " to ", range.most);
  }
  field = count == 0 ? FERRY_NONE : static_cast<T>(count * unit);
}

void read_seconds(const char* name, double& field) {
  const std::string given = env_var(name);
  if (field != 0 || given.empty()) return;
  const char* end = given.data() + given.size();
  const auto [rest, error] = std::from_chars(given.data(), end, field);
  require(error == std::errc{} && rest == end && field > 0, name, " is '", given,
          "', but must be a positive number of seconds");
}

}  // namespace

ferry_config with_environment(ferry_config config) {
  read_seconds("FERRY_TIMEOUT", config.timeout);
  read_count("FERRY_NUM_SMS", {1, INT32_MAX}, config.num_sms);
  read_count("FERRY_MAX_IN_FLIGHT", {1, kMaxInFlight}, config.max_in_flight);
  read_count("FERRY_SMALL_BATCH", {0, kMaxSmallBatch}, config.small_batch);
  read_count("FERRY_HEAP_BYTES", {0, kMaxMemoryBytes, true}, config.heap_bytes);
  read_count("FERRY_WINDOW_BYTES", {1, kMaxMemoryBytes, true}, config.window_bytes);
  return config;
}

}  // namespace ferry
