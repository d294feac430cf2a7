// Allocates an output from the caller's allocator or from the heap.
#include "engine/ops/outputs.h"

#include "core/error.h"
#include "core/tensor.h"

namespace ferry {

std::byte* allocate_output(const ferry_allocator& allocator, int output, ferry_tensor& tensor) {
  require(allocator.allocate != nullptr, "the arguments have no allocator");
  const int64_t bytes = bytes_to_hold(tensor);
  if (allocator.allocate(allocator.context, output, bytes, &tensor) != 0 ||
      (tensor.data == nullptr && bytes > 0)) {
    blame_environment("cannot allocate an output of ", bytes, " bytes");
  }
  require(bytes == 0 || reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0,
          "the allocator's memory is not aligned to 16 bytes");
  return static_cast<std::byte*>(tensor.data);
}

// For a large tensor the host's allocator returns fresh pages, and faulting them in costs more than
// filling them does. The heap's pages stay committed.
bool spares_page_faults(const Device& device, const ferry_tensor& tensor) {
  return device.traits().new_tensors_page_fault && bytes_to_hold(tensor) >= 1 << 20;
}

std::unique_ptr<ferry_block> allocate_in_heap(Heap& heap, ferry_tensor& tensor,
                                              ferry_stream stream) {
  auto block = heap.allocate(bytes_to_hold(tensor), stream);
  if (!block) return nullptr;
  tensor.data = block->data();
  return std::make_unique<ferry_block>(ferry_block{std::move(block)});
}

}  // namespace ferry
