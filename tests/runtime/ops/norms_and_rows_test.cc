// The ops of encoders, fusion and heads, against plain fp64 formulas.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/ops/activation.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/norm.h"
#include "runtime/ops/row_mix.h"
#include "runtime/ops/rows.h"
#include "tests/support/devices.h"
#include "tests/support/op_case.h"

namespace moiety::test {
namespace {

using reference::Row;
using reference::Rows;
using Vars = std::vector<Var>;

constexpr float kNormEpsilon = 1e-5F;

std::string case_name(const std::string& op, int64_t rows, int64_t width) {
  return concat(op, "_", rows, "x", width);
}

Rows normed_in_groups(Rows x, int64_t positions, int64_t groups, const Row& weight,
                      const Row& bias) {
  const int64_t size = std::ssize(weight) / groups;
  const auto count = static_cast<double>(size * positions);
  for (int64_t block = 0; block < std::ssize(x) / positions * groups; ++block) {
    const auto each = [&](const auto& visit) {
      for (int64_t i = 0; i < size * positions; ++i) {
        const int64_t column = block % groups * size + i % size;
        visit(x[block / groups * positions + i / size][column], column);
      }
    };
    double mean = 0;
    double variance = 0;
    each([&](double value, int64_t) { mean += value / count; });
    each([&](double value, int64_t) { variance += std::pow(value - mean, 2) / count; });
    each([&](double& value, int64_t column) {
      value = (value - mean) / std::sqrt(variance + kNormEpsilon) * weight[column] + bias[column];
    });
  }
  return x;
}

OpCase layer_norm_case(int64_t rows, int64_t width) {
  return {case_name("layer_norm", rows, width),
          {{kActivation, {rows, width}},
           {kActivation, {rows, width}},
           {kWeight, {width}},
           {kWeight, {width}}},
          [](OpInputs& in) {
            ops::Residual residual{in.vars[0], in.vars[1]};
            const Var normed =
                ops::add_and_norm(in.tape, residual, *in.weights[2], kNormEpsilon, in.weights[3]);
            return Vars{normed, residual.sum};
          },
          [](const ReferenceInputs& in) {
            const Rows sum = reference::add(in.rows(0), in.rows(1));
            return Expected{{normed_in_groups(sum, 1, 1, in.flat(2), in.flat(3)), sum}};
          }};
}

OpCase group_norm_case(int64_t items, int64_t positions, int64_t width) {
  return {case_name("group_norm", items * positions, width),
          {{kActivation, {items * positions, width}}, {kWeight, {width}}, {kWeight, {width}}},
          [=](OpInputs& in) {
            return Vars{ops::group_norm(in.tape, in.vars[0], positions, 8, *in.weights[1],
                                        *in.weights[2], kNormEpsilon)};
          },
          [=](const ReferenceInputs& in) {
            return Expected{{normed_in_groups(in.rows(0), positions, 8, in.flat(1), in.flat(2))}};
          }};
}

OpCase unit_length_case(int64_t rows, int64_t width) {
  return {case_name("unit_length", rows, width),
          {{kFp32Activation, {rows, width}}},
          [](OpInputs& in) { return Vars{ops::unit_length(in.tape, in.vars[0])}; },
          [=](const ReferenceInputs& in) {
            return Expected{{reference::rms_norm(in.rows(0), Row(width, 1 / std::sqrt(width)), 0)}};
          }};
}

Row softmax_of(Row scores) {
  double total = 0;
  for (double& score : scores) total += score = std::exp(score);
  for (double& score : scores) score /= total;
  return scores;
}

double blended(double x, const Row& shares, double beta) {
  return shares[0] * x * std::erfc(-x / std::sqrt(2)) / 2 +
         shares[1] * x * std::tanh(std::log1p(std::exp(x))) +
         shares[2] * x * reference::sigmoid(beta * x);
}

// Without `shares`, they and β are learned, for three kinds of row in turn.
OpCase activate_case(const char* name, int64_t rows, int64_t width, bool gated,
                     const std::vector<float>& shares = {}, double deviation = 2) {
  constexpr float kBeta = 1.702F;
  std::vector<int32_t> kinds(rows);
  for (int32_t row = 0; row < rows; ++row) kinds[row] = row % 3;
  return {
      case_name(name, rows, width),
      {{kActivation, {rows, gated ? 2 * width : width}, deviation}, {kWeight, {1}}, {kWeight, {9}}},
      [=](OpInputs& in) {
        const ops::Activation curve =
            shares.empty() ? ops::Activation{{}, in.weights[1], in.weights[2]}
                           : ops::Activation{{shares[0], shares[1], shares[2], kBeta}};
        return Vars{
            ops::activate(in.tape, in.vars[0], curve, gated, Tensor::from_host(in.device, kinds))};
      },
      [=](const ReferenceInputs& in) {
        Rows y = in.rows(0);
        for (int64_t row = 0; row < rows; ++row) {
          const Row own = shares.empty() ? softmax_of(reference::to_rows(in.flat(2), 3)[kinds[row]])
                                         : Row(shares.begin(), shares.end());
          for (int64_t i = 0; i < width; ++i) {
            y[row][i] = blended(y[row][i], own, shares.empty() ? in.flat(1)[0] : kBeta) *
                        (gated ? y[row][width + i] : 1);
          }
          y[row].resize(width);
        }
        return Expected{{y}};
      }};
}

OpCase scale_case(int64_t rows, int64_t width) {
  return {case_name("scale", rows, width),
          {{kActivation, {rows, width}}, {kWeight, {1}}},
          [](OpInputs& in) { return Vars{ops::scale(in.tape, in.vars[0], *in.weights[1])}; },
          [=](const ReferenceInputs& in) {
            return Expected{{{reference::add(Row(rows * width), in.flat(0), in.flat(1)[0])}}};
          }};
}

Var dropped_out(Tape& tape, const Var& x, uint64_t first_key, uint64_t site) {
  std::vector<uint64_t> keys(x.value.rows());
  std::iota(keys.begin(), keys.end(), first_key);
  return ops::dropout(tape, x, 0.25, ops::dropout_keys(x.value.device(), keys), site);
}

Row dropout_factors(Device& device, const Shape& shape, uint64_t first_key, uint64_t site) {
  Tape tape(false);
  const Var ones(upload(device, Row(element_count(shape), 1), shape));
  return download(dropped_out(tape, ones, first_key, site).value);
}

// Every device must drop the elements that the plainest does.
OpCase dropout_case(int64_t rows, int64_t width) {
  const auto factors = std::make_shared<Row>();
  return {case_name("dropout", rows, width),
          {{kActivation, {rows, width}}},
          [=](OpInputs& in) {
            *factors = dropout_factors(*make_device(kPlainCpu), {rows, width}, 5, 2);
            return Vars{dropped_out(in.tape, in.vars[0], 5, 2)};
          },
          [=](const ReferenceInputs& in) {
            Row y = in.flat(0);
            for (size_t i = 0; i < y.size(); ++i) y[i] *= (*factors)[i] == 0 ? 0 : 4.0 / 3;
            return Expected{{{y}}};
          }};
}

OpCase squared_error_case(int64_t rows, int64_t width) {
  const Row targets = reference::random_values(rows * width, 77);
  Row weights(rows);
  std::iota(weights.begin(), weights.end(), 0);
  return {case_name("squared_error", rows, width),
          {{kFp32Activation, {rows, width}}},
          [=](OpInputs& in) {
            ops::squared_error(in.tape, in.vars[0], upload(in.device, targets, {rows, width}),
                               upload(in.device, weights, {rows}), in.terms[0]);
            return Vars{};
          },
          [=](const ReferenceInputs& in) {
            double loss = 0;
            for (int64_t i = 0; i < rows * width; ++i) {
              loss += weights[i / width] * std::pow(in.flat(0)[i] - targets[i], 2);
            }
            return Expected{{}, {loss / static_cast<double>(width)}};
          }};
}

// Means that overlap, a row of zeros and a copy, two abreast. The last row goes unused.
OpCase mix_case(int64_t rows, int64_t width) {
  std::vector<Range> means;
  if (rows > 0) means = {{0, rows - 1}, {}, {rows / 2, rows - 1}, {0, 1}};
  return {case_name("mix_rows", rows, width),
          {{kActivation, {rows, width}}},
          [=](OpInputs& in) {
            ops::RowMix mix;
            for (const Range each : means) mix.add_mean(each);
            return Vars{ops::mix_rows(in.tape, in.vars[0], mix, 2)};
          },
          [=](const ReferenceInputs& in) {
            const Rows x = in.rows(0);
            Rows y;
            for (const Range each : means) {
              Row& mean = y.emplace_back(width);
              for (int64_t row = each.begin; row < each.end; ++row) {
                mean = reference::add(mean, x[row], 1 / static_cast<double>(each.size()));
              }
            }
            return Expected{{y}};
          }};
}

OpCase split_and_join_case(int64_t rows, int64_t width) {
  return {case_name("split_and_join", rows, width),
          {{kActivation, {rows, width}}, {kActivation, {2, width}}},
          [](OpInputs& in) {
            const Vars thirds = ops::split_rows(in.tape, in.vars[0], 3);
            return Vars{ops::join_rows(in.tape, {thirds[2], in.vars[1], thirds[0]}), thirds[0]};
          },
          [=](const ReferenceInputs& in) {
            const Rows x = in.rows(0);
            const Rows first(x.begin(), x.begin() + rows / 3);
            Rows joined(x.begin() + 2 * rows / 3, x.end());
            for (const Rows& part : {in.rows(1), first})
              joined.insert(joined.end(), part.begin(), part.end());
            return Expected{{joined, first}};
          }};
}

std::vector<OpCase> media_op_cases() {
  std::vector<OpCase> cases{layer_norm_case(19, 40),
                            layer_norm_case(2, 264),
                            group_norm_case(0, 4, 8),
                            group_norm_case(3, 9, 8),
                            group_norm_case(2, 3, 40),
                            group_norm_case(1, 2, 520),
                            activate_case("gelu", 5, 37, false, {1, 0, 0}),
                            activate_case("mish", 5, 37, true, {0, 1, 0}),
                            activate_case("quick_gelu", 5, 37, false, {0, 0, 1}),
                            activate_case("saturated_mixture", 3, 40, false, {}, 60)};
  for (const auto& [rows, width] :
       std::vector<std::pair<int64_t, int64_t>>{{0, 8}, {19, 21}, {2, 531}}) {
    cases.insert(cases.end(), {layer_norm_case(rows, width), unit_length_case(rows, width),
                               activate_case("mixture", rows, width, true), scale_case(rows, width),
                               dropout_case(rows, width), squared_error_case(rows, width),
                               mix_case(rows, width), split_and_join_case(rows, width)});
  }
  return cases;
}

const bool kMediaOpsRegistered = register_op_cases(media_op_cases());

TEST(Dropout, DropsItsShareByKeyAndSiteAlone) {
  const std::unique_ptr<Device> device = make_device(kPlainCpu);
  const Row factors = dropout_factors(*device, {100, 200}, 0, 1);
  // Five standard deviations of a binomial count.
  EXPECT_NEAR(static_cast<double>(std::ranges::count(factors, 0)), 5000, 306);
  EXPECT_EQ(dropout_factors(*device, {1, 200}, 99, 1), Row(factors.end() - 200, factors.end()));
  EXPECT_NE(dropout_factors(*device, {100, 200}, 0, 2), factors);
}

}  // namespace
}  // namespace moiety::test
