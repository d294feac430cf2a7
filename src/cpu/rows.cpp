// The build defines FERRY_ROW_KERNELS and FERRY_ROW_KERNELS_NAME for each instruction set.
#include "cpu/rows.h"

#include "core/nvfp4.h"
#include "cpu/vectors.h"

namespace ferry::cpu {
namespace {

constexpr int smaller(int a, int b) { return a < b ? a : b; }

void copy(const std::byte* from, std::byte* const* to, int count, int bytes, bool streaming) {
  constexpr int kPiece = 2048;  // Stays in the first-level cache for all destinations.
  for (int begin = 0; begin < bytes; begin += kPiece) {
    const int end = smaller(bytes, begin + kPiece);
    for (int i = 0; i < count; ++i) {
      int at = begin;
      if (streaming && can_stream(to[i])) {
        for (; at + kWidth <= end; at += kWidth) stream(to[i] + at, load(from + at));
      }
      if (at < end) std::memcpy(to[i] + at, from + at, end - at);
    }
  }
}

// Quantises up to kGroup elements.
template <int kGroup>
__attribute__((flatten)) GroupScale quantize_group(const std::byte* from, int elements, int mode,
                                                   std::byte* to) {
  constexpr int kVectors = 2 * kGroup / kWidth;
  using Pairs = uint16_t __attribute__((vector_size(kWidth / 2)));
  Words values[kVectors] = {};
  std::memcpy(values, from, elements == kGroup ? sizeof values : size_t{2} * elements);

  Floats largest{};
  for (const Words words : values) {
    for (int part = 0; part < 2; ++part) {
      const Floats magnitude = BFloat16::widen(words & 0x7fff7fff, part);
      largest = magnitude > largest ? magnitude : largest;  // False for NaN.
    }
  }
  float range = 0;
  for (int i = 0; i < kWidth / 4; ++i) range = largest[i] > range ? largest[i] : range;
  const GroupScale scale = group_scale(range, mode);

  Pairs bytes[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    const Words even = to_fp8(BFloat16::widen(values[i], 0) * scale.multiplier);
    const Words odd = to_fp8(BFloat16::widen(values[i], 1) * scale.multiplier);
    bytes[i] = __builtin_convertvector(even | odd << 8, Pairs);
  }
  std::memcpy(to, bytes, elements);
  return scale;
}

// Quantises up to kNvfp4Block elements into `bytes` bytes, and returns their scale.
__attribute__((flatten)) uint32_t quantize_nvfp4(const std::byte* from, int bytes, float global,
                                                 std::byte* to) {
  constexpr int kBytes = kNvfp4Block / 2;
  uint32_t pairs[kBytes] = {};
  std::memcpy(pairs, from, bytes == kBytes ? sizeof pairs : size_t{4} * bytes);
  uint32_t largest = 0;
  for (const uint32_t pair : pairs) {
    const uint32_t even = pair << 16 & kMagnitude;
    const uint32_t odd = pair & 0x7fff0000;
    const uint32_t larger = even > odd ? even : odd;
    largest = larger > largest ? larger : largest;
  }
  const Nvfp4Block block(largest, global);
  uint8_t packed[kBytes];
  for (int i = 0; i < kBytes; ++i) {
    packed[i] = static_cast<uint8_t>(block.encode(pairs[i] << 16) |
                                     block.encode(pairs[i] & 0xffff0000) << 4);
  }
  std::memcpy(to, packed, bytes == kBytes ? sizeof packed : bytes);
  return block.scale_byte();
}

// The global scale, or NaN if it is not usable.
__attribute__((flatten)) float load_global_scale(GlobalScale global) {
  bool usable = true;
  for (int i = 0; i < global.count; ++i)
    usable = usable && is_global_scale(global.copies[i], global.copies[0]);
  return __builtin_bit_cast(float, usable ? global.copies[0] : kNan32);
}

// For the formats whose scales are bytes. quantize_block(begin, size) writes those bytes of the
// row, and returns their scale.
template <class QuantizeBlock>
void in_blocks(int bytes, int block_bytes, std::byte* scales, QuantizeBlock quantize_block) {
  for (int block = 0, begin = 0; begin < bytes; ++block, begin += block_bytes) {
    if (block % 4 == 0) std::memset(scales + block, 0, 4);
    scales[block] = static_cast<std::byte>(
        quantize_block(ptrdiff_t{begin}, smaller(block_bytes, bytes - begin)));
  }
}

void quantize(const std::byte* from, int bytes, int mode, GlobalScale global, std::byte* to) {
  std::byte* scales = to + bytes;
  if (mode == FERRY_QUANTIZE_NVFP4) {
    const float multiplier = load_global_scale(global);
    in_blocks(bytes, kNvfp4Block / 2, scales, [&](ptrdiff_t begin, int size) {
      return quantize_nvfp4(from + 4 * begin, size, multiplier, to + begin);
    });
  } else if (mode == FERRY_QUANTIZE_MXFP8) {
    in_blocks(bytes, kMxfp8Block, scales, [&](ptrdiff_t begin, int size) {
      return quantize_group<kMxfp8Block>(from + 2 * begin, size, mode, to + begin).scale >> 23;
    });
  } else if (mode == FERRY_QUANTIZE_FP8_UE8M0) {
    in_blocks(bytes, kFp8Group, scales, [&](ptrdiff_t begin, int size) {
      return quantize_group<kFp8Group>(from + 2 * begin, size, mode, to + begin).scale >> 23;
    });
  } else {
    for (int begin = 0; begin < bytes; begin += kFp8Group, scales += 4) {
      const GroupScale scale = quantize_group<kFp8Group>(
          from + ptrdiff_t{2} * begin, smaller(kFp8Group, bytes - begin), mode, to + begin);
      std::memcpy(scales, &scale.scale, 4);
    }
  }
}

constexpr int kPrefetchAhead = 1024;

// Adds the terms over kVectors vectors, of which each has `bytes` bytes.
template <class Type, int kVectors>
__attribute__((always_inline)) inline void sum_columns(const Term* terms, int count, int at,
                                                       int bytes, Words (&result)[kVectors]) {
  Floats total[kVectors][Type::kParts] = {};
  Floats partial[kVectors][Type::kParts] = {};
  for (const Term* term = terms; term != terms + count; ++term) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      // The processor's own prefetch stops at each page, and is slow to start on so many streams.
      __builtin_prefetch(term->row + at + kPrefetchAhead + ptrdiff_t{v} * kWidth);
      const Words words = load(term->row + at + ptrdiff_t{v} * kWidth, bytes);
#pragma GCC unroll 2
      for (int part = 0; part < Type::kParts; ++part) {
        const Floats product = Type::widen(words, part) * term->weight;
        if (term->role == Term::kOuter) {
          total[v][part] += product;
        } else if (term->role == Term::kInner) {
          partial[v][part] += product;
        } else {
          total[v][part] += Type::widen(Type::round(partial[v][part] + product, part), part);
          partial[v][part] = Floats{};
        }
      }
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    result[v] = Type::round(total[v][0], 0);
    if constexpr (Type::kParts == 2) result[v] |= Type::round(total[v][1], 1);
  }
}

template <class Type>
void sum_as(const Term* terms, int count, std::byte* to, const GatherJobs& jobs) {
  constexpr int kVectors = kWidth == 64 ? 4 : 2;  // As many as the registers hold.
  const bool streaming = jobs.streaming && can_stream(to);
  const int end = jobs.bytes;
  int at = 0;
  for (; at + kVectors * kWidth <= end; at += kVectors * kWidth) {
    Words result[kVectors];
    sum_columns<Type>(terms, count, at, kWidth, result);
    if (streaming) {
      for (int v = 0; v < kVectors; ++v) stream(to + at + ptrdiff_t{v} * kWidth, result[v]);
    } else {
      std::memcpy(to + at, result, sizeof result);
    }
  }
  for (; at < end; at += kWidth) {
    const int bytes = smaller(kWidth, end - at);
    Words result[1];
    sum_columns<Type>(terms, count, at, bytes, result);
    std::memcpy(to + at, result, bytes);
  }
}

void sum(const Term* terms, int count, std::byte* to, const GatherJobs& jobs) {
  if (jobs.dtype == FERRY_BFLOAT16) return sum_as<BFloat16>(terms, count, to, jobs);
  if (jobs.dtype == FERRY_FLOAT16) return sum_as<Float16>(terms, count, to, jobs);
  return sum_as<Float32>(terms, count, to, jobs);
}

__attribute__((flatten)) uint32_t digest(const Located& row, const RowFormat& format) {
  uint32_t sum = 0;
  const int words = format.bytes / 4;
  for (int word = 0; word < words; ++word) {  // The compiler makes vectors of this.
    uint32_t value = 0;
    std::memcpy(&value, row.data + ptrdiff_t{4} * word, 4);
    sum += stir(value, word);
  }
  return sum + digest_rest(row, format, 4 * words, 0, 1);
}

template <class Type>
__attribute__((flatten)) void dot_and_scale_as(const DotAndScaleJobs& jobs, int64_t index) {
  constexpr int kFloats = kWidth / 4;
  constexpr int kVectors =
      kDotPartials / (kFloats * Type::kParts);  // In each kDotPartials columns.
  std::byte* row = jobs.rows + index * jobs.pitch;
  const std::byte* other = jobs.others != nullptr ? jobs.others + index * jobs.others_pitch : row;
  const float weight = jobs.weights[index];
  Floats sums[kVectors][Type::kParts] = {};
  const auto step = [&](int at, int bytes) {
    const Words own = load(row + at, bytes);
    const Words others = load(other + at, bytes);
    Words scaled{};
    for (int part = 0; part < Type::kParts; ++part) {
      const Floats values = Type::widen(own, part);
      sums[at / kWidth % kVectors][part] += values * Type::widen(others, part);
      scaled |= Type::round(values * weight + 0.0F, part);
    }
    std::memcpy(row + at, &scaled, bytes);
  };
  const int whole = jobs.bytes / kWidth * kWidth;
  for (int at = 0; at < whole; at += kWidth) step(at, kWidth);
  if (whole < jobs.bytes) step(whole, jobs.bytes - whole);
  if (jobs.dots == nullptr) return;

  float partials[kDotPartials];
  for (int i = 0; i < kDotPartials; ++i) {
    const int word = i / Type::kParts;
    partials[i] = sums[word / kFloats][i % Type::kParts][word % kFloats];
  }
  for (int half = kDotPartials / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partials[i] += partials[i + half];
  }
  jobs.dots[index] = as_floats(Float32::round(Floats{partials[0]}, 0))[0];
}

void dot_and_scale(const DotAndScaleJobs& jobs, int64_t row) {
  if (jobs.dtype == FERRY_BFLOAT16) return dot_and_scale_as<BFloat16>(jobs, row);
  if (jobs.dtype == FERRY_FLOAT16) return dot_and_scale_as<Float16>(jobs, row);
  return dot_and_scale_as<Float32>(jobs, row);
}

}  // namespace

const RowKernels FERRY_ROW_KERNELS = {FERRY_ROW_KERNELS_NAME, copy, quantize, sum, digest,
                                      dot_and_scale};

}  // namespace ferry::cpu
