// The places where a kernel may touch a peer's memory. These do nothing, and leave no instruction.
// benchmarks/link_model builds the kernels against a header of the same name, which delays them.
#pragma once

#include <cstddef>

namespace ferry::cuda::link_hooks {

// Every thread calls this as its kernel starts.
template <class Context>
__device__ __forceinline__ void attach(const Context& /*context*/) {}

// Each lane of a warp names one read or write that the warp is about to make, or a null address.
// The warp calls `await` before it uses what it has read, or writes. It may do so in parts, each of
// which begins with `start_part`.
struct Access {
  __device__ __forceinline__ Access(const void* /*address*/, int /*bytes*/, bool /*writes*/) {}
  __device__ __forceinline__ void start_part(int /*bytes*/) {}
  __device__ __forceinline__ void await() const {}
};

// The same for one thread's small reads.
__device__ __forceinline__ void start_read(const void* /*address*/, int /*bytes*/) {}
__device__ __forceinline__ void await_reads() {}

// These follow a wait for bulk stores, and a fence at system scope.
__device__ __forceinline__ void await_writes() {}
__device__ __forceinline__ void await_fence() {}

}  // namespace ferry::cuda::link_hooks
