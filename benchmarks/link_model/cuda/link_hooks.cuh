// A model of NVLink, for ranks that share one GPU. It stands in for src/cuda/link_hooks.cuh, which
// says when each hook is called.
//
// A rank has a clock for the bytes that leave it and one for those that come: the time at which the
// link will have carried all that has been asked of it. An access to a peer's memory advances the
// sender's and the receiver's. A write waits for the later of the two, a read waits the latency
// longer, and so does a fence.
#pragma once

#include "cuda/ptx.cuh"
#include "engine/protocol/args.h"

namespace ferry::cuda::link_hooks {

struct Settings {
  float ns_a_byte;
  uint32_t latency_ns;
};
__constant__ Settings settings;

inline constexpr int kPeers = 8;
inline constexpr int kPageBits = 21;
inline constexpr uint32_t kTicks = 16;  // In a nanosecond.

struct Pages {
  uint32_t first;
  uint32_t count;
};
struct alignas(16) Links {
  Pages pages[2 * kPeers];  // Each peer's window and heap. This rank's own have no pages.
  unsigned long long* clocks[kPeers];  // NOLINT(google-runtime-int): the atomics' type.
  int own;
  uint32_t written;      // When this block's last write left.
  uint32_t read_by[32];  // When each warp's small reads will have come.
};
__shared__ Links links;

__device__ __forceinline__ uint64_t ticks() { return ptx::nanoseconds() * kTicks; }
__device__ __forceinline__ uint32_t after_latency() {
  return static_cast<uint32_t>(ticks()) + settings.latency_ns * kTicks;
}
// Nearby times are compared by their low 32 bits, which bounds any wait at 134 ms.
__device__ __forceinline__ uint32_t later(uint32_t a, uint32_t b) {
  return static_cast<int32_t>(a - b) > 0 ? a : b;
}
__device__ __forceinline__ void wait_until(uint32_t time) {
  while (static_cast<int32_t>(time - static_cast<uint32_t>(ticks())) > 0) __nanosleep(32);
}

__device__ __forceinline__ void attach(const Context& context) {
  const uint32_t past = static_cast<uint32_t>(ticks()) - settings.latency_ns * kTicks;
  if (threadIdx.x < kPeers) {
    const int p = static_cast<int>(threadIdx.x);
    const auto pages = [&](const std::byte* data, int64_t bytes) -> Pages {
      if (p >= context.peers || p == context.peer) return {};
      return {static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data) >> kPageBits),
              static_cast<uint32_t>(ceil_div(bytes, int64_t{1} << kPageBits))};
    };
    const PeerHeap heap = context.control().state.heap[p];
    links.pages[2 * p] = pages(context.segment[p], context.window.segment_bytes());
    links.pages[2 * p + 1] = pages(heap.data, heap.bytes);
    // A GPU has no other use for Control::wait_queue, with which a segment starts.
    links.clocks[p] = reinterpret_cast<unsigned long long*>(context.segment[p]);
    links.own = context.peer;
    links.written = past;
  }
  if (threadIdx.x < 32) links.read_by[threadIdx.x] = past;
  __syncthreads();
}

// The peer whose memory this is, or -1.
__device__ __forceinline__ int peer_of(const void* address) {
  const auto page = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address) >> kPageBits);
  int peer = -1;
#pragma unroll
  for (int i = 0; i < 2 * kPeers; ++i) {
    if (page - links.pages[i].first < links.pages[i].count) peer = i / 2;
  }
  return peer;
}

__device__ __forceinline__ uint64_t duration(int bytes) {
  return __float2uint_ru(static_cast<float>(bytes) * settings.ns_a_byte * kTicks);
}
// Returns when the bytes will start to move. Clock 0 is for those that leave, and 1 for the others.
__device__ __forceinline__ uint64_t reserve(int peer, int clock, uint64_t now, uint64_t length) {
  atomicMax(links.clocks[peer] + clock, now);
  return atomicAdd(links.clocks[peer] + clock, length);
}

class Access {
 public:
  __device__ __forceinline__ Access(const void* address, int bytes, bool writes) : writes_(writes) {
    const unsigned lanes = __activemask();
    const int peer = peer_of(address);
    if (peer >= 0) {
      const uint64_t now = ticks();
      started_ = static_cast<uint32_t>(now);
      length_ = static_cast<uint32_t>(duration(bytes));
      leaves_ = static_cast<uint32_t>(reserve(writes ? links.own : peer, 0, now, length_));
      comes_ = static_cast<uint32_t>(reserve(writes ? peer : links.own, 1, now, length_));
    }
    __syncwarp(lanes);  // Or the two groups of lanes would each run all that follows.
  }
  __device__ __forceinline__ void start_part(int bytes) {
    started_ = static_cast<uint32_t>(ticks());
    due_ += static_cast<uint32_t>(duration(bytes));
  }
  __device__ __forceinline__ void await() const {
    const unsigned lanes = __activemask();  // Those past the end of a short row are not here.
    if (length_ != 0) {
      const uint32_t moved = later(leaves_, comes_) + (due_ != 0 ? min(due_, length_) : length_);
      const uint32_t end = later(moved, started_);
      wait_until(writes_ ? end : end + settings.latency_ns * kTicks);
      if (writes_) links.written = end;
    }
    __syncwarp(lanes);
  }

 private:
  uint32_t started_ = 0;  // When the warp asked for the latest part.
  uint32_t leaves_ = 0;
  uint32_t comes_ = 0;
  uint32_t length_ = 0;
  uint32_t due_ = 0;  // How much of the length the parts so far take.
  bool writes_;
};

// These take their bytes' share of the link, but do not queue behind the rows.
__device__ __forceinline__ void start_read(const void* address, int bytes) {
  const unsigned lanes = __activemask();
  const int peer = peer_of(address);
  const unsigned same = __match_any_sync(lanes, peer);
  if (peer >= 0 && (same & ((1U << threadIdx.x % 32) - 1)) == 0) {
    atomicAdd(links.clocks[peer], duration(bytes * __popc(same)));
    atomicAdd(links.clocks[links.own] + 1, duration(bytes * __popc(same)));
    links.read_by[threadIdx.x / 32] = after_latency();
  }
  __syncwarp(lanes);
}
__device__ __forceinline__ void await_reads() { wait_until(links.read_by[threadIdx.x / 32]); }

__device__ __forceinline__ void await_writes() {
  wait_until(links.written + settings.latency_ns * kTicks);
}
__device__ __forceinline__ void await_fence() { wait_until(after_latency()); }

}  // namespace ferry::cuda::link_hooks
