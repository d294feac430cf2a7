// The lists of work that a kernel hands to its back end's row movers (primitives.h).
//
// The kernels compute addresses and fill these lists. Only the back end touches a row's bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/device_code.h"
#include "core/limits.h"
#include "ferry/types.h"

namespace ferry {

// The most entries in one list: jobs x fan-out, or jobs x fan-in.
inline constexpr int kTableEntries = 2048;

// The most terms of a sum, or destinations of a row, in the movers that are built for latency.
inline constexpr int kFewTerms = 32;

// Swizzled scales lie in tiles of kSwizzleRows rows and one word of four bytes. The tiles of the
// same rows follow each other.
inline constexpr int kSwizzleRows = 128;
inline constexpr int kSwizzleTile = 4 * kSwizzleRows;

// Where a row's first word lies among swizzled scales, of which each row has `row_bytes`.
constexpr int64_t swizzled_offset(int row, int64_t row_bytes) {
  return (row & -kSwizzleRows) * row_bytes + ((row & 31) << 4 | (row >> 5 & 3) << 2);
}

// The bits of an fp32 by which all rows are scaled as they are quantised. Callers may repeat it.
struct GlobalScale {
  const uint32_t* copies;
  int count;
};

// Where the rows of a tensor, or of a part of a window, lie. All distances are in bytes.
//
// Rows that are yet to be quantised have no scales of their own. `scales` is then their global
// scale, if they have one, and `block_pitch` is the size of all its copies.
struct Region {
  std::byte* data;
  int64_t pitch;
  std::byte* scales;
  int64_t scale_pitch;  // From one row's scales to the next row's. If swizzled, their size.
  int64_t scale_step;   // From one scale of a row to the next.
  int64_t block_pitch;  // From one block of column-major or swizzled scales to the next.
  // The rows in such a block, or 0 if the scales are not in blocks. It is negated if they are
  // swizzled: a flag would make this 64 bytes, and arrays of it conflict in shared memory's banks.
  int32_t block_rows;
  int32_t rows;

  [[nodiscard]] constexpr std::byte* row(int index) const { return data + index * pitch; }
  [[nodiscard]] constexpr bool swizzled() const { return block_rows < 0; }
  [[nodiscard]] constexpr int rows_in_block() const {
    return swizzled() ? -block_rows : block_rows;
  }
  [[nodiscard]] FERRY_HOST_DEVICE std::byte* row_scales(int index) const {
    if (block_rows == 0) return scales + index * scale_pitch;
    const int block = quotient(index, rows_in_block());
    const int row = index - block * rows_in_block();
    return scales + block * block_pitch +
           (swizzled() ? swizzled_offset(row, scale_pitch) : row * scale_pitch);
  }
  [[nodiscard]] FERRY_HOST_DEVICE GlobalScale global_scale() const {
    return {reinterpret_cast<const uint32_t*>(scales), static_cast<int>(block_pitch >> 2)};
  }

  // Describes the scales as swizzled, in blocks of `block` rows with `words` words each.
  constexpr void swizzle(int64_t block, int words) {
    scale_pitch = int64_t{4} * words;
    scale_step = kSwizzleTile;
    block_pitch = round_up(block, kSwizzleRows) * scale_pitch;
    block_rows = -static_cast<int32_t>(block);
  }
};

struct alignas(8) RowRef {
  int32_t region;  // An index into ScatterJobs::regions, or negative for no row.
  int32_t row;

  static constexpr RowRef none() { return {-1, 0}; }
};

// The size of a row as it is written, which is after any quantisation.
struct RowFormat {
  int32_t bytes;
  int32_t scales;       // How many scales go with the row.
  int32_t scale_bytes;  // The size of one scale.

  [[nodiscard]] constexpr int64_t total_bytes() const {
    return bytes + int64_t{scales} * scale_bytes;
  }
};

// The address of a row to hash.
struct Located {
  bool present;
  const std::byte* data;
  const std::byte* scales;
  int64_t scale_step;
};

FERRY_DEVICE_FN Located locate(const Region& region, int row) {
  return {true, region.row(row), region.row_scales(row), region.scale_step};
}

// Job j reads row from[j] once, and writes it to each of to[j * fanout ...].
struct ScatterJobs {
  const Region* regions;
  const RowRef* from;  // Read only for jobs that have a destination.
  const RowRef* to;
  int count;
  int fanout;
  RowFormat format;
  int quantize;     // FERRY_QUANTIZE_*. If it is set, the source is in that format's source_dtype.
  bool throughput;  // Whether throughput matters more than latency.
};

// One weighted row of a sum. Roles let one pass add a rank's rows into a partial sum and round it,
// exactly as that rank would have done before sending it.
struct alignas(16) Term {
  enum Role : uint32_t {
    kOuter,  // The term goes straight into the sum.
    kInner,  // The term goes into the open partial sum.
    kClose   // As kInner. The partial sum is then rounded to the rows' type, and joins the sum.
  };
  const std::byte* row;  // Null for no term.
  float weight;
  Role role;
};

// Job j adds terms[j * fanin ...] in order, in fp32 from zero, and writes the result to to[j].
// The back end may rearrange `terms`.
struct GatherJobs {
  Term* terms;
  std::byte* const* to;  // Null to skip a job.
  int count;
  int fanin;
  int dtype;
  int bytes;  // The size of a row.
  // Whether the results are outputs, which may bypass the cache. Others are soon added up again, so
  // there a lone term of weight 1 may just be copied.
  bool streaming;
  bool flat = false;  // Whether every role is known to be kOuter.
};

// Each of `count` rows from `first` is read once, and written to cell_of(row, k) for each k <
// fanout for which that is not null. A cell has the scales right after the row.
//
// This and CopyJobs are for latency. They need rows of whole, aligned 16-byte vectors, and scales
// of four bytes.
struct FanJobs {
  const Region& source;
  int first;
  int count;
  int fanout;  // At most kFewTerms.
  RowFormat format;
  int quantize;  // As in ScatterJobs.
};

struct alignas(16) Copy {
  const std::byte* from;  // The row's scales lie right after it.
  std::byte* to;
  std::byte* to_scales;
};

struct CopyJobs {
  const Copy* copies;
  int count;
  RowFormat format;
  int64_t scale_step;  // From one scale to the next, at the destinations.
};

struct RowRange {
  int64_t first;
  int64_t end;
};

// The local step of a weighted combine's backward pass, on `count` rows from `first` that all CTAs
// share. dots[j] becomes the dot product of row j of `rows` with row j of `others`, in the order
// that kDotPartials gives. Row j is then replaced by a sum of one term, whose weight is weights[j].
struct DotAndScaleJobs {
  std::byte* rows;
  int64_t pitch;
  const std::byte* others;
  int64_t others_pitch;
  const float* weights;
  float* dots;  // Null for no dot products.
  int dtype;
  int bytes;  // The size of a row.
  int first;
  int count;
  // How many rows the launch has done before these. The rows are dealt to the workers from where
  // the last deal ended, so that many short runs do not all fall to the first workers.
  int earlier;

  // A worker takes every `workers`-th row of this range.
  [[nodiscard]] constexpr RowRange rows_of(int worker, int workers) const {
    return {int64_t{first} + (worker + workers - earlier % workers) % workers,
            int64_t{first} + count};
  }
};

}  // namespace ferry
