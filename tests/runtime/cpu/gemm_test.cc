// The CPU's own GEMM and exp, at sizes and values that the ops' cases do not reach.
#include <gmock/gmock.h>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "runtime/cpu/onednn.h"
#include "runtime/ops/elementwise.h"
#include "tests/support/devices.h"

namespace moiety::test {
namespace {

// Small whole numbers, whose products and sums are exact in any order.
struct WholeMatrix {
  std::vector<double> values;
  std::vector<int32_t> order;
  int64_t stride;
  bool turned;
  Tensor tensor, device_order;

  WholeMatrix(Device& device, std::mt19937& random, Shape shape, DType dtype, bool is_turned,
              bool gathered)
      : turned(is_turned) {
    if (turned) std::swap(shape[0], shape[1]);
    stride = shape[1] + static_cast<int64_t>(random() % 3);
    values.resize(shape[0] * stride);
    for (double& value : values) value = static_cast<double>(random() % 7) - 3;
    tensor = upload(device, values, {shape[0], stride}, dtype);
    for (int64_t row = 0; row < shape[0]; ++row) {
      order.push_back(static_cast<int32_t>(gathered ? random() % (2 * shape[0]) : 2 * row));
    }
    if (gathered) device_order = Tensor::from_host(device, order);
  }

  Operand operand() const { return {tensor.matrix(), turned, 0, device_order.data<int32_t>(), 2}; }
  double at(int64_t row, int64_t column) const {
    if (turned) std::swap(row, column);
    return values[order[row] / 2 * stride + column];
  }
};

struct WholeProduct {
  int64_t m, n, k;
  bool accumulate;
  WholeMatrix a, b, c;

  // Each bit of `form` turns something on.
  WholeProduct(Device& device, std::mt19937& random, const Shape& sizes, DType dtype, unsigned form)
      : m(sizes[0]),
        n(sizes[1]),
        k(sizes[2]),
        accumulate((form & 4U) != 0),
        a(device, random, {m, k}, dtype, (form & 1U) != 0, (form & 8U) != 0),
        b(device, random, {k, n}, dtype, (form & 2U) != 0, (form & 8U) != 0),
        c(device, random, {m, n}, (form & 16U) != 0 ? dtype : DType::kF32, false, false) {}

  Gemm gemm() const {
    return {m, n, k, a.operand(), b.operand(), plain(c.tensor.matrix()), accumulate};
  }

  // Some elements of each row, and all that lie beside the result.
  testing::AssertionResult is_right() const {
    const std::vector<double> result = download(c.tensor);
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t column = 0; column < c.stride; ++column) {
        if (column + 1 < n && m * n * k > 50'000 && (row + column) % 7 != 0) continue;
        double sum = accumulate || column >= n ? c.at(row, column) : 0;
        for (int64_t i = 0; i < k && column < n; ++i) sum += a.at(row, i) * b.at(i, column);
        if (c.tensor.dtype() == DType::kBF16)
          sum = to_float(from_float<BFloat16>(static_cast<float>(sum)));
        if (result[row * c.stride + column] == sum) continue;
        return testing::AssertionFailure()
               << m << " x " << n << " x " << k << " is wrong at " << row << ", " << column;
      }
    }
    return testing::AssertionSuccess();
  }
};

using CpuArithmetic = OnDevice;
INSTANTIATE_TEST_SUITE_P(, CpuArithmetic, testing::Values(kPlainCpu, "avx512"),
                         [](const auto& each) { return "on_" + each.param; });

void expect_exact_across_edges(Device& device, DType dtype) {
  std::mt19937 random(1);
  for (const Shape& sizes : std::vector<Shape>{{1, 1, 1},
                                               {2, 70, 19},
                                               {7, 5, 33},
                                               {11, 9, 40},
                                               {13, 1100, 260},
                                               {50, 17, 16},
                                               {32, 64, 96},
                                               {105, 66, 531},
                                               {17, 18, 1601},
                                               {15, 8300, 3}}) {
    const unsigned forms = dtype == DType::kBF16 ? 32 : 16;
    for (unsigned form = 0; form < forms; form += element_count(sizes) > 300'000 ? 5 : 1) {
      const WholeProduct product(device, random, sizes, dtype, form);
      device.compute().gemm(product.gemm());
      ASSERT_TRUE(product.is_right()) << "in form " << form;
    }
  }
}

TEST_P(CpuArithmetic, GemmIsExactAcrossEveryEdgeOfItsBlocks) {
  expect_exact_across_edges(device(), DType::kF32);
}

// Two threads share a batch of 3 by tiles, and the others by whole products, evenly or not.
TEST_P(CpuArithmetic, ThreadsShareABatchWithNoProductLeftOutOrRepeated) {
  constexpr int64_t kM = 20, kN = 70, kK = 400;
  std::mt19937 random(1);
  for (const int64_t batch : {3, 4, 9}) {
    const WholeMatrix a(device(), random, {batch * kM, kK}, DType::kF32, false, false);
    const WholeMatrix b(device(), random, {batch * kK, kN}, DType::kF32, false, false);
    const WholeMatrix c(device(), random, {(batch + 1) * kM, kN}, DType::kF32, false, false);
    device().compute().gemm({kM, kN, kK, plain(a.tensor.matrix(), kM * a.stride),
                             plain(b.tensor.matrix(), kK * b.stride),
                             plain(c.tensor.matrix(), kM * c.stride), true, batch});
    std::vector<double> expected = c.values;
    for (int64_t row = 0; row < batch * kM; ++row) {
      for (int64_t column = 0; column < kN; ++column) {
        for (int64_t i = 0; i < kK; ++i)
          expected[row * c.stride + column] += a.at(row, i) * b.at(row / kM * kK + i, column);
      }
    }
    EXPECT_EQ(download(c.tensor), expected) << "in a batch of " << batch;
  }
}

// Each way in which this processor can multiply bf16.
class Bf16Gemm
    : public testing::TestWithParam<std::pair<const cpu::KernelTable*, cpu::Bf16Method>> {
 protected:
  static constexpr int64_t kSide = 32;

  static auto all() {
    std::vector<ParamType> methods;
    for (const cpu::KernelTable* table : cpu::supported_kernel_tables()) {
      for (const cpu::Bf16Method method : cpu::supported_bf16_methods(*table))
        methods.emplace_back(table, method);
    }
    return methods;
  }

  // a · bᵀ, from rows that each run along the sum, and from their transposes.
  std::array<std::vector<double>, 2> products(const std::vector<double>& a,
                                              const std::vector<double>& b,
                                              DType result = DType::kF32) {
    const int64_t depth = std::ssize(a) / kSide;
    std::array<std::vector<double>, 2> results;
    for (const bool turned : {false, true}) {
      const auto stored = [&](const std::vector<double>& values) {
        std::vector<double> other(values.size());
        for (int64_t i = 0; i < std::ssize(values); ++i)
          other[i % depth * kSide + i / depth] = values[i];
        return upload(device_, turned ? other : values,
                      turned ? Shape{depth, kSide} : Shape{kSide, depth}, DType::kBF16);
      };
      const Tensor left = stored(a), right = stored(b);
      const Tensor c(device_, result, {kSide, kSide});
      device_.compute().gemm({kSide,
                              kSide,
                              depth,
                              {left.matrix(), turned},
                              {right.matrix(), !turned},
                              plain(c.matrix())});
      results.at(turned ? 1 : 0) = download(c);
    }
    return results;
  }

  cpu::CpuDevice device_{{.kernels = GetParam().first, .bf16 = GetParam().second}};

 public:
  static auto methods() { return testing::ValuesIn(all()); }
};
INSTANTIATE_TEST_SUITE_P(, Bf16Gemm, Bf16Gemm::methods(), [](const auto& each) {
  return concat(each.param.first == &plain_kernels() ? concat(kPlainCpu, "_") : "avx512_",
                static_cast<int>(each.param.second));
});

TEST_P(Bf16Gemm, IsExactForWholeNumbersAcrossEveryEdge) {
  expect_exact_across_edges(device_, DType::kBF16);
}

// Rounding an operand to bf16 already costs 1e-3.
TEST_P(Bf16Gemm, IsCloseWhateverTheRowsSizesAndOutliers) {
  constexpr int64_t kDepth = 1001;
  std::mt19937 random(1);
  const auto draw = [&] {
    std::vector<double> values(kSide * kDepth);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const double size = std::pow(10, i / kDepth - 16) * (random() % 200 == 0 ? 30 : 1);
      values[i] = to_float(
          from_float<BFloat16>(static_cast<float>(size * std::normal_distribution<>()(random))));
    }
    return values;
  };
  const std::vector<double> a = draw(), b = draw();
  for (const std::vector<double>& c : products(a, b)) {
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < kSide * kSide; ++i) {
      const auto left = a.begin() + i / kSide * kDepth;
      const double exact =
          std::inner_product(left, left + kDepth, b.begin() + i % kSide * kDepth, 0.0);
      const double size = std::pow(10, i / kSide + i % kSide - 32);
      errors += std::pow((c[i] - exact) / size, 2);
      squares += std::pow(exact / size, 2);
    }
    EXPECT_LT(std::sqrt(errors / squares), 4e-4);
  }
}

// A row times itself is the worst case, whether one value has its whole norm or all share it.
TEST_P(Bf16Gemm, SumsNeverOverflow) {
  constexpr int64_t kDepth = 1024;
  for (const double value : {255.0, -255.0, 181.0, 128.0}) {
    std::vector<double> rows(kSide * kDepth);
    const auto count = [](int64_t row) { return smaller(kDepth, (row % 2 + 2) << (row / 2) >> 1); };
    for (int64_t row = 0; row < kSide; ++row) std::fill_n(&rows[row * kDepth], count(row), value);
    for (const std::vector<double>& c : products(rows, rows)) {
      for (int64_t row = 0; row < kSide; ++row) {
        const double exact = value * value * static_cast<double>(count(row));
        ASSERT_NEAR(c[row * kSide + row], exact, 1e-4 * exact);
      }
    }
  }
}

TEST_P(Bf16Gemm, ANonFiniteValueSpoilsItsOwnResultsAndNoOthers) {
  constexpr int64_t kDepth = 41;
  for (const double bad : {NAN, INFINITY, -INFINITY}) {
    std::vector<double> a(kSide * kDepth, -1), b = a;
    a[3 * kDepth + 40] = bad;
    b[7 * kDepth + 7] = bad;
    std::fill_n(&a[5 * kDepth], kDepth, 0);
    for (const std::vector<double>& c : products(a, b, DType::kBF16)) {
      for (int64_t i = 0; i < kSide * kSide; ++i) {
        if (i / kSide == 3 || i % kSide == 7) {
          ASSERT_FALSE(std::isfinite(c[i])) << i;
        } else {
          ASSERT_EQ(c[i], i / kSide == 5 ? 0 : kDepth) << i;
        }
      }
    }
  }
}

// SwiGLU of (x, 1) is x / (1 + e^-x), which for a negative x has all of exp's relative error.
TEST_P(CpuArithmetic, ExpIsAccurateOverItsWholeRange) {
  std::vector<double> inputs;
  for (int step = -8600; step < 9900; ++step) inputs.push_back(static_cast<float>(step * 0.01001));
  const auto count = std::ssize(inputs);
  inputs.resize(2 * count, 1);
  Tape tape(false);
  const auto results =
      download(ops::swiglu(tape, Var(upload(device(), inputs, {1, 2 * count}))).value);
  for (int64_t i = 0; i < count; ++i) {
    const double exact = inputs[i] / (1 + std::exp(-inputs[i]));
    ASSERT_NEAR(results[i], exact, 3e-7 * std::abs(exact)) << "at " << inputs[i];
  }
}

TEST(OneDnn, TakesItsCurrentKernelsForRaggedBlocks) {
  const auto methods = cpu::supported_bf16_methods(*cpu::supported_kernel_tables().front());
  if (std::ranges::count(methods, cpu::Bf16Method::kOneDnn) == 0)
    GTEST_SKIP() << "this processor has no bf16 instructions";
  const std::unique_ptr<Device> device = make_device(kPlainCpu);
  std::mt19937 random(1);
  for (unsigned form = 0; form < 32; ++form) {
    if (form % 4 == 3) continue;  // no op transposes both operands
    const WholeProduct product(*device, random, {77, 130, 99}, DType::kBF16, form);
    EXPECT_THAT(cpu::onednn_kernel(product.gemm()), testing::StartsWith("brg"))
        << "in form " << form;
  }
}

}  // namespace
}  // namespace moiety::test
