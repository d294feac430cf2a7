// GPU memory that another process can map, and host memory that a kernel can reach.
#pragma once

#include "core/segment.h"
#include "cuda/driver.h"

namespace ferry::cuda {

// Who uses a segment, besides this GPU.
enum class Reach : uint8_t { kPeers, kNic };

std::shared_ptr<Segment> reserve_segment(const Gpu& gpu, int64_t bytes, Reach reach);
// Fails where the two GPUs have no peer access.
void grant_access(const Gpu& gpu, const std::byte* data, int64_t bytes);
std::shared_ptr<Segment> allocate_private_segment(const Gpu& gpu, int64_t bytes);
std::shared_ptr<Segment> allocate_pinned_segment(const Gpu& gpu, int64_t bytes);

}  // namespace ferry::cuda
