// Describes a framework's tensors to the C API, and allocates the outputs in that framework.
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

// Wraps an adapter from ferry_ep/frameworks, for one Python type of tensor.
class Framework {
 public:
  Framework(nb::handle type, const nb::object& adapter, int device_index);

  [[nodiscard]] nb::handle type() const { return type_; }
  [[nodiscard]] const nb::object& adapter() const { return adapter_; }

  // What a call needs of a tensor: contiguous rows, nothing, its own memory to write to, adjacent
  // values, where a tensor of no dimensions counts as a vector of one, or its own memory to read
  // while the caller is still writing it.
  enum class Need { kRows, kAnyStrides, kWritable, kScalarOrVector, kSignalled };
  // Describes an input. If its memory does not hold its values as needed, `tensor` is replaced by
  // one whose memory does.
  ferry_tensor view(nb::object& tensor, const char* name, Need need) const;
  // Allocates an output and sets `wanted.data`. If `dtype` is null, `wanted.dtype` gives the type.
  // `make` is one of the next two.
  nb::object allocate(nb::handle make, ferry_tensor& wanted, nb::handle dtype) const;
  // The result holds only until the caller's code runs again, which may change the current device.
  [[nodiscard]] nb::object allocator() const { return allocator_(); }
  // Its tensors count their edits in place, even in torch's inference mode.
  [[nodiscard]] nb::handle versioned_allocator() const { return empty_versioned_; }
  void mark_written(nb::handle tensor) const { mark_written_(tensor); }
  void share_with_current_stream(nb::handle tensor) const { share_(tensor); }
  [[nodiscard]] nb::object dtype_of(nb::handle tensor) const { return tensor.attr(dtype_); }
  nb::object wrap(Block block, const ferry_tensor& tensor, nb::handle dtype) const;

 private:
  struct Description {
    ferry_tensor tensor;
    int device_index;  // -1 is the CPU, and -2 is a device that Ferry does not support.
    bool writable;
  };
  [[nodiscard]] std::optional<Description> exchange(nb::handle tensor) const;
  [[nodiscard]] Description describe(nb::handle tensor) const;
  [[nodiscard]] bool is_lazy(nb::handle tensor, const ferry_tensor& described) const;
  [[nodiscard]] nb::object dtype_for(const ferry_tensor& tensor, nb::handle dtype) const;

  nb::object type_;
  nb::object adapter_;
  nb::object allocator_;
  nb::object empty_versioned_;
  nb::object mark_written_;
  nb::object share_;
  nb::object dtypes_;
  nb::object forward_ad_;  // torch's module of that name, or None.
  // These are the interned names of attributes, or null if this type of tensor lacks them.
  nb::object dtype_;
  nb::object current_level_;
  nb::object requires_grad_;
  nb::object is_neg_;
  nb::object storage_offset_;
  const DLPackExchangeAPI* api_ = nullptr;
  int device_index_;
};

// One call's tensors: the inputs that it must keep alive, and the outputs as they are made.
class Tensors {
 public:
  Tensors(const Framework& framework, Interruption& interruption)
      : framework_(framework), interruption_(interruption) {
    inputs_.reserve(kUsualInputs);
  }
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;

  [[nodiscard]] const Framework& framework() const { return framework_; }
  [[nodiscard]] ferry_allocator allocator() { return {&Tensors::allocate, this}; }
  void keep(nb::object input) { inputs_.push_back(std::move(input)); }
  // Makes the framework count the tensor as edited in place, now and at each `mark_written`.
  void will_write(const Framework& framework, nb::handle tensor);
  void mark_written() const;
  // Gives an output the dtype of `input`, which Ferry may know only by its size.
  void inherit_dtype(int output, nb::handle input);
  void supply(int output, nb::object tensor) { outputs_.at(output) = std::move(tensor); }
  // Returns None if the call has no such output.
  nb::object output(int output) const;
  void adopt(int output, Block block, const ferry_tensor& tensor);
  // Is called when a later half begins.
  void forget_allocator() { make_.reset(); }
  // Tells the framework that the current stream uses every input and output.
  void share_with_current_stream() const;

  // The exception with which the framework failed to allocate an output, if it did.
  std::optional<nb::python_error> failure;

 private:
  static constexpr size_t kUsualInputs = 8;

  static int allocate(void* self, int32_t output, size_t bytes, ferry_tensor* tensor) noexcept;

  const Framework& framework_;
  Interruption& interruption_;
  nb::object make_;  // From Framework::allocator, at the first output.
  std::vector<nb::object> inputs_;
  std::vector<std::pair<const Framework*, nb::handle>> written_;  // They are among the inputs.
  std::array<nb::object, FERRY_OUTPUT_KINDS> dtypes_;
  std::array<nb::object, FERRY_OUTPUT_KINDS> outputs_;
};

}  // namespace ferry::binding
