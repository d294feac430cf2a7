// Checking and describing the tensors that callers pass.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <ostream>

#include "ferry/types.h"

namespace ferry {

// A tensor as rows with contiguous elements.
struct Matrix {
  std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t pitch = 0;
  int32_t dtype = 0;

  [[nodiscard]] int64_t row_bytes() const;
  // The number of bytes from the start of the first row to the end of the last.
  [[nodiscard]] int64_t extent() const { return rows > 0 ? (rows - 1) * pitch + row_bytes() : 0; }
};

// Throws unless `tensor` is a valid 2-D tensor, of any strides.
void require_2d(const ferry_tensor& tensor, const char* name);
// Throws unless `tensor` is valid and has contiguous rows. With `stacked`, a 3-D tensor is accepted
// too, and its first two dimensions are folded into one.
Matrix as_matrix(const ferry_tensor& tensor, const char* name, bool stacked = false);

void require_dtype(const ferry_tensor& tensor, const char* name, int32_t dtype);
using Lengths = std::initializer_list<int64_t>;
inline constexpr int64_t kAnyLength = -1;
void require_lengths(const ferry_tensor& tensor, const char* name, Lengths shape);
// Throws unless `tensor` is contiguous and 1-D, with this type and length.
std::byte* as_vector(const ferry_tensor& tensor, const char* name, int32_t dtype, int64_t length);

// A contiguous tensor that has no memory yet.
ferry_tensor dense(int32_t dtype, std::initializer_list<int64_t> shape);
// The bytes to allocate for a tensor: all that its strides span, with the last column's padding.
int64_t bytes_to_hold(const ferry_tensor& tensor);

// It is spelt out only when it is printed, so a check that passes pays nothing for naming it.
struct DtypeName {
  int32_t dtype;
};
constexpr DtypeName dtype_name(int32_t dtype) { return {dtype}; }
std::ostream& operator<<(std::ostream& out, DtypeName name);

}  // namespace ferry
