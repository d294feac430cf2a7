// The inline PTX of the GEMMs, which needs sm_90a. Addresses of shared memory are 32-bit.
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

namespace ferry::cuda::ptx {

__device__ __forceinline__ float approximate_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}

// True in one lane of a whole warp. The compiler then knows that no other runs the branch.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{\n\t.reg .pred p;\n\telect.sync _|p, 0xffffffff;\n\tselp.u32 %0, 1, 0, p;\n\t}"
               : "=r"(elected));
  return elected != 0;
}

// A whole warpgroup calls these. The first waits until others have given the registers back.
template <int kCount>
__device__ __forceinline__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A barrier of the block's first kThreads threads.
template <int kThreads>
__device__ __forceinline__ void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// With no branch, by which the compiler could skip the work that makes the value.
__device__ __forceinline__ void store_if(bool wanted, uint2* to, uint2 value) {
  asm volatile(
      "{\n\t.reg .pred p;\n\tsetp.ne.u32 p, %0, 0;\n\t@p st.global.v2.u32 [%1], {%2, %3};\n\t}" ::
          "r"(uint32_t{wanted}),
      "l"(to), "r"(value.x), "r"(value.y)
      : "memory");
}

// ---- Ordering with other kernels ----

__device__ __forceinline__ uint64_t load_acquire_gpu(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_acquire_gpu(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ __forceinline__ void add_release_gpu(uint32_t* counter, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ __forceinline__ void fence_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// ---- Clusters ----

__device__ __forceinline__ uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of that block.
__device__ __forceinline__ uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A barrier of all the cluster's threads, which releases and acquires.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
}

// ---- mbarriers. An arrival releases, and a wait acquires. ----

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` is from in_block.
__device__ __forceinline__ void mbarrier_arrive_remote(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and keeps the phase open until that many bytes have landed too.
__device__ __forceinline__ void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void mbarrier_expect_remote(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

// Whether the phase of that parity has ended. It may sleep for a short while first.
__device__ __forceinline__ bool mbarrier_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
      "{\n\t.reg .pred p;\n\t"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n\t"
      "selp.u32 %0, 1, 0, p;\n\t}"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
}

// The same, with no sleep.
__device__ __forceinline__ bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
      "{\n\t.reg .pred p;\n\t"
      "mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n\t"
      "selp.u32 %0, 1, 0, p;\n\t}"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
}

// Like mbarrier_passed, but acquires what the other block has released too.
__device__ __forceinline__ bool mbarrier_passed_in_cluster(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
      "{\n\t.reg .pred p;\n\t"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n\t"
      "selp.u32 %0, 1, 0, p;\n\t}"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
}

// ---- Copies that count on an mbarrier ----

__device__ __forceinline__ void copy_word(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// The arrival comes once this thread's words have landed.
__device__ __forceinline__ void mbarrier_arrive_after_words(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Both addresses are from in_block. Its count is a release for the cluster.
__device__ __forceinline__ void store_remote(uint32_t to, int4 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Tells L2 whether to evict what a copy reads before other lines.
__device__ __forceinline__ uint64_t cache_policy(bool evict_first) {
  uint64_t policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// What lies outside the tensor is read as zeros, and counts as bytes too.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int4 at,
                                         uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
      : "memory");
}

// The box lands at `to` in both blocks of the cluster, and counts on the barrier of each.
__device__ __forceinline__ void load_box_for_both(uint32_t to, const CUtensorMap& map, int4 at,
                                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// ---- Tensor cores ----

// Stores four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l
// / 8.
__device__ __forceinline__ void store_matrices(uint32_t row, uint4 fragments) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
               : "memory");
}

// The same, with each matrix transposed.
__device__ __forceinline__ void store_transposed(uint32_t row, uint4 fragments) {
  asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
               : "memory");
}

// Describes an operand in shared memory that has the 128-byte swizzle, with its lines in groups of
// eight. If the lines run across the inner dimension, `block_bytes` separate its blocks of 64.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address, uint32_t block_bytes) {
  constexpr uint64_t kSwizzleAndGroups = uint64_t{1} << 62 | uint64_t{1024 >> 4} << 32;
  return kSwizzleAndGroups | ((block_bytes >> 4) << 16 | (address & 0x3ffff) >> 4);
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving a use of a sum across the instructions above.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// An instruction lists as many registers as its shape has sums. It is always given 128, and the
// compiler drops those that it leaves out.
#define FERRY_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FERRY_SUMS_32 FERRY_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FERRY_SUMS_48 FERRY_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FERRY_SUMS_64 FERRY_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FERRY_SUMS_80 FERRY_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FERRY_SUMS_96 FERRY_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FERRY_SUMS_112 FERRY_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FERRY_SUMS_128 FERRY_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FERRY_SUMS_144 FERRY_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FERRY_SUMS_160 FERRY_SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FERRY_SUMS_176 FERRY_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FERRY_SUMS_192 FERRY_SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FERRY_SUMS_208 FERRY_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FERRY_SUMS_224 FERRY_SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FERRY_SUMS_240 FERRY_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FERRY_SUMS_256 FERRY_SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define FERRY_BIND_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define FERRY_BIND_16(i) \
  FERRY_BIND_4(i), FERRY_BIND_4((i) + 4), FERRY_BIND_4((i) + 8), FERRY_BIND_4((i) + 12)
#define FERRY_BIND_64(i) \
  FERRY_BIND_16(i), FERRY_BIND_16((i) + 16), FERRY_BIND_16((i) + 32), FERRY_BIND_16((i) + 48)
#define FERRY_WGMMA_IF(n)                                                                  \
  if constexpr (kN == (n))                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" FERRY_SUMS_##n \
               "}, %128, %129, 1, 1, 1, %130, %131;"                                       \
               : FERRY_BIND_64(0), FERRY_BIND_64(64)                                       \
               : "l"(m), "l"(n_side), "n"(int{kMAcross}), "n"(int{kNAcross}))

// Adds the product of a 64 x 16 operand and a kN x 16 one to the first kN / 2 sums of each thread
// of a warpgroup. The flags say whose lines run across the inner dimension.
template <int kN, bool kMAcross, bool kNAcross>
__device__ __forceinline__ void wgmma(float (&sums)[128], uint64_t m, uint64_t n_side) {
  static_assert(kN % 16 == 0 && kN >= 16 && kN <= 256);
  FERRY_WGMMA_IF(16);
  FERRY_WGMMA_IF(32);
  FERRY_WGMMA_IF(48);
  FERRY_WGMMA_IF(64);
  FERRY_WGMMA_IF(80);
  FERRY_WGMMA_IF(96);
  FERRY_WGMMA_IF(112);
  FERRY_WGMMA_IF(128);
  FERRY_WGMMA_IF(144);
  FERRY_WGMMA_IF(160);
  FERRY_WGMMA_IF(176);
  FERRY_WGMMA_IF(192);
  FERRY_WGMMA_IF(208);
  FERRY_WGMMA_IF(224);
  FERRY_WGMMA_IF(240);
  FERRY_WGMMA_IF(256);
}

// The product of a 64 x 32 operand and a 128 x 32 one, which replaces the sums unless it `kAdds`.
template <bool kAdds>
__device__ __forceinline__ void wgmma_e4m3(float (&sums)[64], uint64_t m, uint64_t n_side) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" FERRY_SUMS_128
               "}, %64, %65, %66, 1, 1;"
               : FERRY_BIND_64(0)
               : "l"(m), "l"(n_side), "n"(int{kAdds}));
}

}  // namespace ferry::cuda::ptx
