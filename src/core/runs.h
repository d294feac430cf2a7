// Cutting runs of items into parts.
#pragma once

#include <algorithm>

#include "core/device_code.h"

namespace ferry {

// Whether 0 <= value < limit, in one comparison.
constexpr bool below(uint64_t value, uint64_t limit) { return value < limit; }

// A run of items: tokens, rows or columns.
struct Span {
  int begin;
  int count;

  [[nodiscard]] constexpr int end() const { return begin + count; }
};

// The items that are in both.
constexpr Span common(Span a, Span b) {
  const int begin = std::max(a.begin, b.begin);
  return {begin, std::max(std::min(a.end(), b.end()) - begin, 0)};
}

// Part `index` when `total` items are cut into `parts` consecutive runs.
constexpr Span split(int total, int parts, int index, int each) {
  const int extra = total - each * parts;
  return {index * each + std::min(index, extra), each + (index < extra ? 1 : 0)};
}
FERRY_HOST_DEVICE inline Span split(int total, int parts, int index) {
  return split(total, parts, index, quotient(total, parts));
}
// The same for a total that small_quotient takes.
FERRY_HOST_DEVICE inline Span small_split(int total, int parts, int index) {
  return split(total, parts, index, small_quotient(total, parts));
}

// Calls body(span) on consecutive pieces of `whole` that have at most `most` items.
template <class Body>
FERRY_DEVICE_FN void in_pieces(Span whole, int most, Body body) {
  for (int done = 0; done < whole.count;) {
    const int count = std::min(most, whole.count - done);
    body(Span{whole.begin + done, count});
    done += count;
  }
}

}  // namespace ferry
