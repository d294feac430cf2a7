// The CPU's conversions on every 16-bit value. The Python suite judges whole operations.
#include "cpu/rows.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "core/formats.h"
#include "core/numerics.h"

namespace ferry::cpu {
namespace {

using Row = std::vector<uint16_t>;
constexpr int kValues = 65536;

Row every_value() {
  Row row(kValues);
  std::iota(row.begin(), row.end(), uint16_t{0});
  return row;
}

Row shuffled(uint32_t seed) {
  Row row = every_value();
  std::ranges::shuffle(row, std::mt19937(seed));
  return row;
}

const std::byte* bytes(const Row& row) { return reinterpret_cast<const std::byte*>(row.data()); }

Row sum(const RowKernels& kernels, int dtype, const std::vector<Term>& terms) {
  Row row(kValues);
  kernels.sum(terms.data(), static_cast<int>(terms.size()),
              reinterpret_cast<std::byte*>(row.data()), {.dtype = dtype, .bytes = 2 * kValues});
  return row;
}

// The quantised row, and then its scales.
std::vector<std::byte> quantize(const RowKernels& kernels, const Row& row, int hidden, int mode) {
  const WireFormat& wire = kWireFormats.at(mode - 1);
  const int row_bytes = wire.row_bytes(hidden);
  std::vector<std::byte> out(row_bytes + wire.scales(hidden) * dtype_bytes(wire.scale_dtype));
  const auto global = std::bit_cast<uint32_t>(0.37F);
  kernels.quantize(bytes(row), row_bytes, mode, {&global, 1}, out.data());
  return out;
}

template <class T>
testing::AssertionResult same(const std::vector<T>& got, const std::vector<T>& wanted) {
  const auto [one, other] = std::ranges::mismatch(got, wanted);
  if (one == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "element " << one - got.begin() << " is " << static_cast<int>(*one) << ", not "
         << static_cast<int>(*other);
}

class Rows : public testing::TestWithParam<const RowKernels*> {
 protected:
  void SetUp() override {
#ifdef __x86_64__
    if ((&kernels == &kAvx2 && !__builtin_cpu_supports("avx2")) ||
        (&kernels == &kAvx512 && !__builtin_cpu_supports("avx512bw"))) {
      GTEST_SKIP() << "this processor lacks " << kernels.name;
    }
#endif
  }

  const RowKernels& kernels = *GetParam();
};

// The tests that compare a wider instruction set with the portable one.
class WideRows : public Rows {};

std::string name(const testing::TestParamInfo<const RowKernels*>& info) { return info.param->name; }

#ifdef __x86_64__
INSTANTIATE_TEST_SUITE_P(Isa, Rows, testing::Values(&kPortable, &kAvx2, &kAvx512), name);
INSTANTIATE_TEST_SUITE_P(Isa, WideRows, testing::Values(&kAvx2, &kAvx512), name);
#else
INSTANTIATE_TEST_SUITE_P(Isa, Rows, testing::Values(&kPortable), name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(WideRows);
#endif

struct Format {
  int dtype;
  int infinity;
};
constexpr std::array<Format, 2> kFormats{{{FERRY_BFLOAT16, 0x7f80}, {FERRY_FLOAT16, 0x7c00}}};

TEST_P(Rows, EveryValueSurvivesWideningAndRounding) {
  const Row row = every_value();
  for (const auto [dtype, infinity] : kFormats) {
    Row wanted = row;
    for (uint16_t& value : wanted) {
      if ((value & 0x7fff) > infinity) value = kNan16;
    }
    wanted[0x8000] = 0;  // A sum starts from +0.
    EXPECT_TRUE(same(sum(kernels, dtype, {{bytes(row), 1.0F, Term::kOuter}}), wanted)) << dtype;
  }
}

TEST_P(Rows, EveryMidpointRoundsToEven) {
  for (const auto [dtype, infinity] : kFormats) {
    Row lower(kValues);
    Row upper(kValues);
    Row even(kValues);
    for (int value = 1; value < kValues; ++value) {
      if (value == 0x8000 || (value & 0x7fff) >= infinity) continue;
      lower[value] = value;
      upper[value] = value + 1;
      even[value] = value + value % 2;
    }
    const Row mean = sum(kernels, dtype,
                         {{bytes(lower), 0.5F, Term::kOuter}, {bytes(upper), 0.5F, Term::kOuter}});
    EXPECT_TRUE(same(mean, even)) << dtype;
  }
}

TEST_P(WideRows, SumsAgreeWithPortable) {
  const Row row = every_value();
  const Row second = shuffled(1);
  const Row third = shuffled(2);
  for (const int dtype : {FERRY_BFLOAT16, FERRY_FLOAT16, FERRY_FLOAT32}) {
    for (const float weight : {1.0F / 3, -1.0009765F, 0x1p-14F, 0x1p-126F, 6e4F}) {
      const std::vector<Term> one{{bytes(row), weight, Term::kOuter}};
      const std::vector<Term> nested{{bytes(row), weight, Term::kInner},
                                     {bytes(second), 0.7F, Term::kClose},
                                     {bytes(third), 1.0F, Term::kOuter}};
      for (const auto& terms : {one, nested}) {
        EXPECT_TRUE(same(sum(kernels, dtype, terms), sum(kPortable, dtype, terms)))
            << "dtype " << dtype << ", weight " << weight << ", " << terms.size() << " terms";
      }
    }
  }
}

TEST_P(WideRows, QuantisingAgreesWithPortable) {
  // In order, a group spans one exponent; with a stride of 17 it spans FP8's whole range.
  Row strided = every_value();
  for (uint16_t& value : strided) value = static_cast<uint16_t>(value * 17);
  for (const Row& row : {every_value(), strided, shuffled(3)}) {
    for (int mode = 1; mode <= std::ssize(kWireFormats); ++mode) {
      for (const int hidden : {kValues, mode == FERRY_QUANTIZE_NVFP4 ? 1002 : 1001}) {
        EXPECT_TRUE(
            same(quantize(kernels, row, hidden, mode), quantize(kPortable, row, hidden, mode)))
            << "mode " << mode << ", hidden " << hidden;
      }
    }
  }
}

}  // namespace
}  // namespace ferry::cpu
