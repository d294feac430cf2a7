// Finds memory for an operation's outputs.
#pragma once

#include "engine/heap.h"

// The C API's name for a block.
struct ferry_block {
  std::unique_ptr<ferry::Heap::Block> block;
};

namespace ferry {

// Sets `tensor.data` to memory from the caller's allocator.
std::byte* allocate_output(const ferry_allocator& allocator, int output, ferry_tensor& tensor);
// Whether an output belongs in the heap even though no peer will write to it.
bool spares_page_faults(const Device& device, const ferry_tensor& tensor);
// Sets `tensor.data` to a block of the heap. Null if there is no room.
std::unique_ptr<ferry_block> allocate_in_heap(Heap& heap, ferry_tensor& tensor,
                                              ferry_stream stream);

}  // namespace ferry
