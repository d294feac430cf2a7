// Carries an exception from a Python signal handler past a running call of the C API.
#pragma once

#include <optional>
#include <thread>

#include "errors.h"

namespace ferry::binding {

// Holds an exception that must not unwind through the library, until the call has returned. Every
// member needs the GIL.
class Interruption {
 public:
  // Runs the handlers of the signals that have come, unless it holds an exception already.
  void poll() {
    polling_ = std::this_thread::get_id();
    if (!error_ && PyErr_CheckSignals() != 0) error_.emplace();
    polling_ = {};
  }
  [[nodiscard]] bool inside_handler() const { return polling_ == std::this_thread::get_id(); }

  [[nodiscard]] bool held() const { return error_.has_value(); }
  void hold(nb::python_error&& error) { error_.emplace(std::move(error)); }
  void raise_if_held() {
    if (!error_) return;
    error_->restore();
    error_.reset();
    throw nb::python_error();
  }

 private:
  std::thread::id polling_;
  std::optional<nb::python_error> error_;
};

}  // namespace ferry::binding
