// All of Ferry's inline PTX but the GEMMs', which ptx_gemm.cuh has. A name carries its ordering
// guarantee.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define FERRY_HAS_TMA 1
#else
#define FERRY_HAS_TMA 0
#endif

namespace ferry::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same value, by a way that the compiler cannot repeat. The whole warp must call it.
__device__ __forceinline__ uint32_t in_register(uint32_t value) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(value));
  return value;
}

__device__ __forceinline__ float approximate_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

// ---- Epochs. System scope reaches other GPUs and the host. ----

__device__ __forceinline__ uint64_t load_acquire_sys(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ __forceinline__ int32_t load_acquire_sys(const int32_t* from) {
  int32_t value;
  asm volatile("ld.acquire.sys.global.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ __forceinline__ uint64_t load_relaxed_sys(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed_sys(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__device__ __forceinline__ void store_release_gpu(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__device__ __forceinline__ void fence_sc_sys() { asm volatile("fence.sc.sys;" ::: "memory"); }
__device__ __forceinline__ void fence_acq_rel_sys() {
  asm volatile("fence.acq_rel.sys;" ::: "memory");
}
__device__ __forceinline__ void fence_acq_rel_gpu() {
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Returns the old value.
__device__ __forceinline__ uint32_t add_acq_rel_gpu(uint32_t* counter, uint32_t value) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(value)
               : "memory");
  return old;
}

// A kernel that may start early goes no further until the one before it has ended and flushed.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if FERRY_HAS_TMA
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Such a kernel may be launched once every block has said this, or has ended. It orders none of
// this kernel's writes. But if every cluster has waited for the previous kernel first, the next is
// launched after that one's flush, and Ferry relies on its seeing that one's writes as any later
// launch would.
__device__ __forceinline__ void let_next_kernel_start() {
#if FERRY_HAS_TMA
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// ---- Rows. These are coherent: `.nc` may return stale bytes of what a peer wrote. ----

__device__ __forceinline__ uint4 load_once(const std::byte* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

__device__ __forceinline__ void store_once(std::byte* to, uint4 v) {
  asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w));
}

// Both arguments are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const std::byte* from,
                                               [[maybe_unused]] uint32_t bytes) {
#if FERRY_HAS_TMA
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// ---- Rounding, to nearest even. A NaN becomes all ones but the sign. ----

__device__ __forceinline__ uint32_t round_to_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t round_to_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#if FERRY_HAS_TMA

// ---- Bulk copies. They run in the async proxy, which ordinary fences do not order. ----

// Orders this thread's ordinary and bulk accesses, in shared and global memory.
__device__ __forceinline__ void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

__device__ __forceinline__ void barrier_init(uint64_t* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
}

// For sm_120, a load into `.shared::cluster` becomes a call into the driver. `.shared::cta` needs
// PTX 8.6, and CUDA 12.8 is the first release that has it.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define FERRY_STAGE_SPACE ".shared::cta"
#else
#define FERRY_STAGE_SPACE ".shared::cluster"
#endif

// The barrier's phase ends when the bytes have landed.
__device__ __forceinline__ void bulk_load(void* stage, const std::byte* from, uint32_t bytes,
                                          uint64_t* barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n\t"
      "cp.async.bulk" FERRY_STAGE_SPACE
      ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(stage)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// This waits for the copy engine alone, never for a peer, so it needs no deadline.
__device__ __forceinline__ void barrier_wait(uint64_t* barrier, uint32_t phase) {
  uint32_t done = 0;
  while (done == 0) {  // NOLINT(bugprone-infinite-loop): the PTX sets it.
    asm volatile(
        "{\n\t.reg .pred p;\n\t"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n\t"
        "selp.u32 %0, 1, 0, p;\n\t}"
        : "=r"(done)
        : "r"(shared_address(barrier)), "r"(phase)
        : "memory");
  }
}

__device__ __forceinline__ void bulk_store(std::byte* to, const void* stage, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n\t"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(stage)), "r"(bytes)
      : "memory");
}

// This thread's bulk stores have read their stage. It says NOTHING of their destinations.
__device__ __forceinline__ void bulk_wait_stage_free() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// This thread's bulk stores have been written.
__device__ __forceinline__ void bulk_wait_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

#endif  // FERRY_HAS_TMA

}  // namespace ferry::cuda::ptx
