// Tensors in and out. A Framework is the native face of an adapter in ferry_ep/frameworks.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "errors.h"
#include "interruption.h"

namespace ferry::binding {

// Owns a piece of the heap for as long as a tensor refers to it.
struct Block {
  std::unique_ptr<ferry_block, decltype(&ferry_block_free)> handle;

  explicit Block(ferry_block* block) : handle(block, ferry_block_free) {}
  [[nodiscard]] uintptr_t address() const {
    return reinterpret_cast<uintptr_t>(ferry_block_data(handle.get()));
  }
};

class Framework {
 public:
  Framework(nb::handle type, const nb::object& adapter, int device_index);

  [[nodiscard]] nb::handle type() const { return type_; }
  [[nodiscard]] const nb::object& adapter() const { return adapter_; }

  enum class Need { kRows, kAnyStrides, kWritable };
  // Describes an input. If its memory does not hold its values as needed, `tensor` is replaced by
  // one whose memory does.
  ferry_tensor view(nb::object& tensor, const char* name, Need need) const;
  // `dtype` may be null, for a type that Ferry names itself. Sets `wanted.data`.
  nb::object allocate(ferry_tensor& wanted, nb::handle dtype, bool versioned) const;
  nb::object wrap(Block block, const ferry_tensor& tensor, nb::handle dtype) const;

 private:
  struct Description {
    ferry_tensor tensor;
    int device_index;
    bool writable;
  };
  [[nodiscard]] std::optional<Description> exchange(nb::handle tensor) const;
  [[nodiscard]] Description describe(nb::handle tensor) const;
  [[nodiscard]] bool is_lazy(nb::handle tensor, const ferry_tensor& seen) const;
  [[nodiscard]] nb::object dtype_for(const ferry_tensor& tensor, nb::handle dtype) const;

  nb::object type_;
  nb::object adapter_;
  nb::object empty_strided_;
  nb::object empty_versioned_;
  nb::object dtypes_;
  nb::object requires_grad_;  // The attribute's name, if this framework has it.
  nb::object is_neg_;         // Likewise.
  nb::object storage_offset_;
  const DLPackExchangeAPI* api_ = nullptr;
  int device_index_;
};

// One call's tensors: the inputs that it must keep alive, and the outputs as they are made.
class Tensors {
 public:
  Tensors(const Framework& framework, Interruption& interruption)
      : framework_(framework), interruption_(interruption) {}
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;

  [[nodiscard]] const Framework& framework() const { return framework_; }
  [[nodiscard]] ferry_allocator allocator() { return {&Tensors::allocate, this}; }
  void keep(nb::object input) { inputs_.push_back(std::move(input)); }
  // The framework counts these as changed in place: now, and at each `mark_written`.
  void will_write(const Framework& framework, nb::handle tensor);
  void mark_written() const;
  // That output takes this input's dtype.
  void inherit_dtype(int output, nb::handle input);
  void supply(int output, nb::object tensor) { outputs_.at(output) = std::move(tensor); }
  // None if there is no such output.
  nb::object output(int output) const;
  void adopt(int output, Block block, const ferry_tensor& tensor);
  // Tells the framework that the current stream uses all of them.
  void share_with_current_stream() const;

  // Why an allocation failed.
  std::optional<nb::python_error> failure;

 private:
  static int allocate(void* self, int32_t output, size_t bytes, ferry_tensor* tensor) noexcept;

  const Framework& framework_;
  Interruption& interruption_;
  std::vector<nb::object> inputs_;
  std::vector<std::pair<const Framework*, nb::handle>> written_;  // They are among the inputs.
  std::array<nb::object, FERRY_OUTPUT_KINDS> dtypes_;
  std::array<nb::object, FERRY_OUTPUT_KINDS> outputs_;
};

}  // namespace ferry::binding
