// The CPU's own GEMM and exp, at sizes and values that the ops' cases do not reach.
#include <cmath>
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
        c(device, random, {m, n}, DType::kF32, false, false) {}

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
        if (result[row * c.stride + column] == sum) continue;
        return testing::AssertionFailure()
               << m << " x " << n << " x " << k << " is wrong at " << row << ", " << column;
      }
    }
    return testing::AssertionSuccess();
  }
};

using CpuArithmetic = OnDevice;
INSTANTIATE_TEST_SUITE_P(, CpuArithmetic, testing::Values("avx2", "avx512"),
                         [](const auto& each) { return "on_" + each.param; });

TEST_P(CpuArithmetic, GemmIsExactAcrossEveryEdgeOfItsBlocks) {
  std::mt19937 random(1);
  for (const Shape& sizes : std::vector<Shape>{{1, 1, 1},
                                               {2, 70, 19},
                                               {7, 5, 33},
                                               {11, 9, 40},
                                               {13, 1100, 260},
                                               {50, 17, 16},
                                               {105, 66, 530},
                                               {15, 8300, 3}}) {
    for (unsigned form = 0; form < 16; form += element_count(sizes) > 1'000'000 ? 5 : 1) {
      for (const DType dtype : {DType::kF32, DType::kBF16}) {
        if (dtype == DType::kBF16 && form >= 8) continue;  // only fp32 is gathered
        const WholeProduct product(device(), random, sizes, dtype, form);
        device().compute().gemm(product.gemm());
        ASSERT_TRUE(product.is_right()) << "in form " << form;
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

void check_onednn(DType dtype) {
  const std::unique_ptr<Device> device = make_device("avx2");
  std::mt19937 random(1);
  for (const Shape& sizes : std::vector<Shape>{{1, 1, 1}, {1, 40, 9}, {33, 17, 70}}) {
    for (unsigned form = 0; form < 8; ++form) {
      const WholeProduct product(*device, random, sizes, dtype, form);
      device->compute().synchronize();
      cpu::onednn_gemm(product.gemm());
      ASSERT_TRUE(product.is_right()) << "in form " << form;
    }
  }
}

TEST(OneDnn, MultipliesFp32) { check_onednn(DType::kF32); }

TEST(OneDnn, MultipliesBf16) {
  if (!cpu::has_bf16_instructions()) GTEST_SKIP() << "this processor has no bf16 instructions";
  check_onednn(DType::kBF16);
}

}  // namespace
}  // namespace moiety::test
