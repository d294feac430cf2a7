// GPU memory that another process can map, and host memory that a kernel can reach.
#pragma once

#include "core/segment.h"
#include "cuda/driver.h"

namespace ferry::cuda {

std::shared_ptr<Segment> allocate_segment(const Gpu& gpu, int64_t bytes);
std::shared_ptr<Segment> map_segment(const Gpu& gpu, const Descriptor& descriptor, int64_t bytes);
// Fails where the two GPUs have no peer access.
void grant_access(const Gpu& gpu, const Segment& segment);
std::shared_ptr<Segment> allocate_private_segment(const Gpu& gpu, int64_t bytes);
std::shared_ptr<Segment> allocate_pinned_segment(const Gpu& gpu, int64_t bytes);

}  // namespace ferry::cuda
