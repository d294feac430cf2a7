// The checks of a caller's tensors, with the messages that name what is wrong.
#include "core/tensor.h"

#include <algorithm>
#include <array>
#include <span>

#include "core/error.h"
#include "core/formats.h"

namespace ferry {

int64_t Matrix::row_bytes() const { return columns * dtype_bytes(dtype); }

void require_2d(const ferry_tensor& tensor, const char* name) {
  require(tensor.ndim == 2, name, " has ", tensor.ndim, " dimensions, but must have 2");
  const int size = dtype_bytes(tensor.dtype);
  require(size > 0 && tensor.dtype % 8 == 0, name, " has elements of ", dtype_bits(tensor.dtype),
          " bits; view it as whole bytes");
  const auto [rows, columns, unused] = tensor.shape;
  require(rows >= 0 && columns >= 0, name, " has the negative shape [", rows, ", ", columns, "]");
  require(rows <= kMaxRows, name, " has ", rows, " rows, but the limit is ", kMaxRows);
  require(columns <= kMaxRowBytes / size, name, " has ", columns,
          " columns, but the limit for a row is ", kMaxRowBytes, " bytes");
  if (rows == 0 || columns == 0) return;
  require(tensor.data != nullptr, name, " has ", rows, " rows but no memory");
  const int64_t grain = std::min(size & -size, 8);
  const int64_t offsets = reinterpret_cast<intptr_t>(tensor.data) |
                          (rows > 1 ? tensor.strides[0] : 0) |
                          (columns > 1 ? tensor.strides[1] : 0);
  require(offsets % grain == 0, name, " is not aligned to its elements of ", size, " bytes");
}

Matrix as_matrix(const ferry_tensor& tensor, const char* name, bool stacked) {
  if (stacked && tensor.ndim == 3) {
    const auto [blocks, rows, columns] = tensor.shape;
    require(blocks >= 0 && rows >= 0 && blocks <= kMaxRows && rows <= kMaxRows, name,
            " has the shape [", blocks, ", ", rows, ", ", columns, "], which is out of range");
    require(blocks <= 1 || rows <= 1 || tensor.strides[0] == rows * tensor.strides[1], name,
            " has gaps between its experts; make it contiguous");
    const int64_t pitch = tensor.strides[rows > 1 ? 1 : 0];
    return as_matrix(
        {tensor.data, tensor.dtype, 2, {blocks * rows, columns, 0}, {pitch, tensor.strides[2], 0}},
        name);
  }
  require_2d(tensor, name);
  Matrix matrix{static_cast<std::byte*>(tensor.data), tensor.shape[0], tensor.shape[1],
                tensor.strides[0], tensor.dtype};
  if (matrix.rows <= 1 || matrix.columns == 0) matrix.pitch = matrix.row_bytes();
  require(matrix.rows == 0 || matrix.columns <= 1 || tensor.strides[1] == dtype_bytes(tensor.dtype),
          name, " has elements ", tensor.strides[1], " bytes apart; make its rows contiguous");
  require(matrix.pitch >= 0, name, " has a negative stride; make it contiguous");
  return matrix;
}

void require_dtype(const ferry_tensor& tensor, const char* name, int32_t dtype) {
  require(tensor.dtype == dtype, name, " is ", dtype_name(tensor.dtype), ", but must be ",
          dtype_name(dtype));
}

void require_lengths(const ferry_tensor& tensor, const char* name, Lengths shape) {
  require(tensor.ndim > 0 && tensor.ndim <= 3, name, " is missing");
  const std::span found(tensor.shape, tensor.ndim);
  const auto fits = [](int64_t n, int64_t m) { return m == kAnyLength || n == m; };
  if (std::ranges::equal(found, shape, fits)) return;
  const auto spelt = [](const auto& lengths) {
    std::string all;
    for (const int64_t n : lengths)
      all += text(all.empty() ? "" : ", ", n == kAnyLength ? "any" : text(n));
    return "[" + all + "]";
  };
  require(false, name, " has the shape ", spelt(found), ", but must have ", spelt(shape));
}

std::byte* as_vector(const ferry_tensor& tensor, const char* name, int32_t dtype, int64_t length) {
  require_dtype(tensor, name, dtype);
  require(tensor.ndim == 1 && tensor.shape[0] == length, name, " must have the shape [", length,
          "]");
  return as_matrix({tensor.data, dtype, 2, {1, length, 0}, {0, tensor.strides[0], 0}}, name).data;
}

ferry_tensor dense(int32_t dtype, std::initializer_list<int64_t> shape) {
  ferry_tensor tensor{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
  std::copy(shape.begin(), shape.end(), tensor.shape);
  int64_t stride = dtype_bytes(dtype);
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

int64_t bytes_to_hold(const ferry_tensor& tensor) {
  int64_t bytes = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    bytes = std::max(bytes, tensor.shape[axis] * tensor.strides[axis]);
  }
  return bytes;
}

std::ostream& operator<<(std::ostream& out, DtypeName name) {
  const int32_t dtype = name.dtype;
  // Both tables are in the order of DLPack's type codes.
  static constexpr std::array<const char*, 7> kSized = {"int",    "uint",    "float", "opaque",
                                                        "bfloat", "complex", "bool"};
  static constexpr std::array<const char*, 8> kFloat8 = {
      "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"};
  const size_t code = static_cast<uint32_t>(dtype) >> 16;
  const int bits = dtype_bits(dtype);
  if (code < kSized.size()) return out << kSized.at(code) << bits;
  if (code < kSized.size() + kFloat8.size()) {
    return out << "float8_" << kFloat8.at(code - kSized.size());
  }
  return out << "type " << code << " of " << bits << " bits";
}

}  // namespace ferry
