#include "config.h"

#include <charconv>

#include "values.h"

namespace ferry::binding {
namespace {

void read_device(nb::handle value, ferry_config& config) {
  const std::string name = text_of(value);
  config.device = name.starts_with("cuda") ? FERRY_DEVICE_CUDA : FERRY_DEVICE_CPU;
  config.device_index = -1;
  if (name == "cpu" || name == "cpu:0" || name == "cuda") return;
  if (name.starts_with("cuda:")) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + 5, end, config.device_index);
    if (parsed.ptr == end && config.device_index >= 0) return;
  }
  bad_input("device is ", short_repr(value), ", but must be 'cpu', 'cuda' or 'cuda:N'");
}

}  // namespace

void read_settings(const nb::dict& settings, ferry_config& config) {
  const auto given = [&](const char* name, auto read) {
    if (settings.contains(name) && !settings[name].is_none()) read(settings[name]);
  };
  const auto count = [&]<class T>(const char* name, T& field) {
    given(name, [&](nb::handle value) { field = integer<T>(value, name, 1); });
  };
  const auto count_or_none = [&]<class T>(const char* name, T& field) {
    given(name, [&](nb::handle value) {
      field = integer<T>(value, name, 0);
      if (field == 0) field = FERRY_NONE;
    });
  };
  given("refusal", [](nb::handle reason) { bad_input(text_of(reason)); });
  given("device", [&](nb::handle value) { read_device(value, config); });
  given("reduction", [&](nb::handle value) {
    config.reduction = choice(value, "reduction", std::array{"fast", "exact"});
  });
  given("node_id", [&](nb::handle value) {
    // The text is the string's own, which `settings` keeps alive.
    if (!nb::try_cast(value, config.node_id)) {
      bad_input("node_id is ", short_repr(value), ", but must be a string");
    }
  });
  given("ucx_path",
        [&](nb::handle value) { config.ucx_path = nb::cast<nb::bytes>(value).c_str(); });
  given("masks", [&](nb::handle value) { config.masks = nb::bool_(value) ? 1 : 0; });
  count("num_experts", config.num_experts);
  count("num_sms", config.num_sms);
  count("max_in_flight", config.max_in_flight);
  count("window_bytes", config.window_bytes);
  count("staging_bytes", config.staging_bytes);
  given("lazy_heap", [&](nb::handle value) { config.lazy_heap = truth(value) ? 1 : 0; });
  count_or_none("heap_bytes", config.heap_bytes);
  count_or_none("small_batch", config.small_batch);
  given("timeout", [&](nb::handle value) {
    if (!nb::try_cast(value, config.timeout) || !(config.timeout > 0)) {
      bad_input("timeout is ", short_repr(value), ", but must be a positive number of seconds");
    }
  });
}

}  // namespace ferry::binding
