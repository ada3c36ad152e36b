#include "runtime/optim/muon.h"

#include <cmath>
#include <numeric>

#include "tests/support/devices.h"
#include "tests/support/reference.h"

namespace moiety::test {
namespace {

MOIETY_ON_EACH_DEVICE(Muon);

// U · diag(values) · Vᵀ, where the columns of U and of V are orthonormal. Newton-Schulz keeps
// those, so the reference needs only the singular values, at any size.
reference::Row with_singular_values(MatrixShape shape, const reference::Row& values) {
  const auto cosine = [](int64_t size, int64_t at, size_t which) {
    const auto length = static_cast<double>(size);
    return std::sqrt(2 / length) * std::cos(M_PI * (static_cast<double>(at) + 0.5) *
                                            static_cast<double>(which + 1) / length);
  };
  reference::Row matrix(shape.rows * shape.columns);
  for (size_t which = 0; which < values.size(); ++which) {
    reference::Row right;
    for (int64_t at = 0; at < shape.columns; ++at)
      right.push_back(cosine(shape.columns, at, which));
    for (int64_t row = 0; row < shape.rows; ++row) {
      const double left = values[which] * cosine(shape.rows, row, which);
      for (int64_t at = 0; at < shape.columns; ++at)
        matrix[row * shape.columns + at] += left * right[at];
    }
  }
  return matrix;
}

reference::Row orthogonalised(reference::Row values) {
  const double norm =
      std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
  for (double& value : values) {
    value /= std::max(norm, 1e-7);
    for (int step = 0; step < 5; ++step)
      value = 3.4445 * value - 4.7750 * std::pow(value, 3) + 2.0315 * std::pow(value, 5);
  }
  return values;
}

// One step for a fused parameter of three matrices, of which the last has no gradient or momentum.
void check_muon(Device& device, MatrixShape shape) {
  SCOPED_TRACE(concat(shape.rows, " x ", shape.columns));
  const Parameter parameter{{.name = "fused",
                             .shape = {3 * shape.rows, shape.columns},
                             .parts = std::vector(3, Part{"part", shape.rows}),
                             .hidden = true}};
  const reference::Rows gradients{{3, 2, 1}, {-10, 40, 20}, {0, 0, 0}};
  const reference::Rows momenta{{1, -4, 2}, {5, 5, 5}, {0, 0, 0}};
  reference::Rows given_gradients;
  reference::Rows given_momenta;
  reference::Rows new_momenta;
  reference::Rows directions;
  for (size_t part = 0; part < 3; ++part) {
    const reference::Row clipped = reference::add({0, 0, 0}, gradients[part], 0.5);
    const reference::Row momentum = reference::add(clipped, momenta[part], 0.95);
    given_gradients.push_back(with_singular_values(shape, gradients[part]));
    given_momenta.push_back(with_singular_values(shape, momenta[part]));
    new_momenta.push_back(with_singular_values(shape, momentum));
    directions.push_back(
        with_singular_values(shape, orthogonalised(reference::add(clipped, momentum, 0.95))));
  }
  const int64_t size = parameter.size();
  const reference::Row weights = reference::random_values(size, 1, 0.001);
  const Update update{&parameter,
                      {1, 0.1, 2, 0.5},
                      upload(device, weights, {size}),
                      upload(device, reference::flatten(given_gradients), {size}),
                      {},
                      {upload(device, reference::flatten(given_momenta), {size})}};
  moiety::Muon({0.9, 0.95, 1e-8}).apply({update});

  const double step = 0.1 * 0.2 * std::sqrt(static_cast<double>(larger(shape.rows, shape.columns)));
  const reference::Row expected = reference::add(reference::add(weights, weights, -0.1 * 2),
                                                 reference::flatten(directions), -step);
  EXPECT_TRUE(all_close(download(update.weights), expected, 1e-3));
  EXPECT_TRUE(all_close(download(update.state[0]), reference::flatten(new_momenta), 1e-6));
  EXPECT_EQ(download(update.gradients), reference::Row(size));
}

// The last two have their symmetric products made in strips.
TEST_P(Muon, OrthogonalisesEachMatrixByItself) {
  for (const MatrixShape shape : {MatrixShape{5, 37}, {37, 5}, {257, 259}, {259, 257}})
    check_muon(device(), shape);
}

// With full rank, since Newton-Schulz magnifies any rounding outside a matrix's range.
TEST_P(Muon, MultipliesInBf16) {
  const Parameter parameter{{.name = "matrix", .shape = {24, 70}, .hidden = true}};
  const int64_t size = parameter.size();
  const auto stepped = [&](const Tensor& copy) {
    const Update update{&parameter,
                        {1, 0.1, 0, 1},
                        Tensor::zeros(device(), DType::kF32, {size}),
                        upload(device(), reference::random_values(size, 1), {size}),
                        copy,
                        {Tensor::zeros(device(), DType::kF32, {size})}};
    moiety::Muon({0.9, 0.95, 1e-8}).apply({update});
    return download(update.weights);
  };
  const Tensor copy(device(), DType::kBF16, {size});
  const reference::Row rounded = stepped(copy);
  EXPECT_TRUE(all_close(rounded, stepped({}), 0.05));
  EXPECT_TRUE(all_close(download(copy), rounded, 0x1p-8));
}

}  // namespace
}  // namespace moiety::test
