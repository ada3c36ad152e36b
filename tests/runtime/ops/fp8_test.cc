#include "runtime/ops/fp8.h"

#include <algorithm>
#include <cmath>

#include "runtime/io/block_codes.h"
#include "runtime/ops/diversity.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/linear.h"
#include "tests/support/devices.h"
#include "tests/support/op_case.h"

namespace moiety::test {
namespace {

using reference::Row;
using reference::Rows;

double nearest_e4m3(double value) {
  const double step = std::exp2(std::max(-6.0, std::floor(std::log2(std::abs(value)))) - 3);
  return std::nearbyint(value / step) * step;
}

// In blocks of `height` rows.
Rows rounded_to_fp8(Rows rows, size_t height) {
  for (size_t top = 0; top < rows.size(); top += height) {
    for (size_t left = 0; left < rows[top].size(); left += kFp8Block) {
      const auto each = [&](const auto& use) {
        for (size_t row = top; row < top + height; ++row)
          std::ranges::for_each(std::span(rows[row]).subspan(left, kFp8Block), use);
      };
      double scale = 0x1p-119;
      each([&](double value) {
        while (std::abs(value) > 448 * scale) scale *= 2;
      });
      each([&](double& value) { value = nearest_e4m3(value / scale) * scale; });
    }
  }
  return rows;
}

Rows transpose_of(const Rows& rows) {
  Rows result(rows[0].size(), Row(rows.size()));
  for (size_t i = 0; i < rows.size(); ++i) {
    for (size_t j = 0; j < result.size(); ++j) result[j][i] = rows[i][j];
  }
  return result;
}

Rows decoded_fp8(Device& device, Fp8Rows from, int64_t rows, int64_t width, bool of_weights) {
  std::vector<uint8_t> codes(rows * width);
  std::vector<float> scales(fp8_scales_for(rows * width, of_weights));
  device.compute().download(codes.data(), from.codes, rows * width);
  device.compute().download(scales.data(), from.scales, std::ssize(scales) * 4);
  Rows result(rows, Row(width));
  for (int64_t i = 0; i < rows * width; ++i) {
    const int64_t row = i / width;
    result[row][i % width] =
        values_of_codes(CodeFormat::kE4M3)[codes[i]] *
        scales[(row / (of_weights ? kFp8Block : 1) * width + i % width) / kFp8Block];
  }
  return result;
}

// Sizes vary within a block by more than E4M3's range, and between blocks.
Row widely_spread(int64_t count) {
  Row values = reference::random_values(count, 3);
  for (int64_t i = 0; i < count; ++i)
    values[i] = std::ldexp(values[i], static_cast<int>(i / 128 % 5 * 9 + i / 50000 - i % 23));
  return values;
}

MOIETY_ON_EACH_DEVICE(Fp8Rounding);

TEST_P(Fp8Rounding, TakesTheNearestCodeInRows) {
  Row values = widely_spread(int64_t{7} * 384);
  std::fill_n(values.begin(), 384, 0);
  values[128] = 448;
  values[256] = -450;
  const Tensor rows = upload(device(), values, {7, 384}, DType::kBF16);
  ops::Fp8Room room(device());
  const Fp8Rows rounded = room.empty(rows.size());
  ops::round_rows(device().compute(), {}, 7, rows.matrix(), rounded);
  EXPECT_EQ(decoded_fp8(device(), rounded, 7, 384, false),
            rounded_to_fp8(reference::to_rows(download(rows), 384), 1));
}

TEST_P(Fp8Rounding, HidesNoValueThatIsNotFinite) {
  Row values(256, 1);
  values[5] = INFINITY;
  values[200] = NAN;
  const Tensor rows = upload(device(), values, {2, 128}, DType::kBF16);
  ops::Fp8Room room(device());
  const Fp8Rows rounded = room.empty(rows.size());
  ops::round_rows(device().compute(), {}, 2, rows.matrix(), rounded);
  const Row found = reference::flatten(decoded_fp8(device(), rounded, 2, 128, false));
  EXPECT_TRUE(std::isnan(found[5]) && std::isnan(found[200]));
}

TEST_P(Fp8Rounding, FollowsTheWeightsFromStepToStep) {
  ParameterStore store(device(), DType::kBF16);
  const Parameter& weight = store.declare(
      {.name = "experts.up", .shape = {256, 384}, .placement = {2, {0, 1}}, .hidden = true});
  store.allocate(false);
  ops::Fp8Weights copies(store);
  for (const Row& values : {Row(weight.size(), 1), widely_spread(weight.size())}) {
    overwrite(weight.value(), values);
    const ops::Fp8Weights::InUse step(copies);
    ops::Fp8Room room(device());
    const Rows expected = rounded_to_fp8(reference::to_rows(download(weight.value()), 384), 128);
    EXPECT_TRUE(decoded_fp8(device(), room.weights(weight), 512, 384, true) == expected);
    const Fp8Rows second = room.weights(weight, true).after(weight.size() / 2, true);
    EXPECT_TRUE(decoded_fp8(device(), second, 384, 256, true) ==
                transpose_of({expected.begin() + 256, expected.end()}));
  }
  EXPECT_EQ(weight.fp8, nullptr);
}

class Fp8Products : public testing::Test {
 protected:
  void SetUp() override {
    if (!device_ || !device_->tiling().fused_gemm) GTEST_SKIP() << "FP8 needs a Hopper GPU";
  }

  OpResult run(OpCase op, bool in_fp8) {
    op.run = [this, in_fp8, own = op.run](OpInputs& in) {
      for (Parameter* weight : in.weights) {
        if (in_fp8 && weight != nullptr && weight->shape[0] > 1) weight->fp8 = &no_copy_;
      }
      return own(in);
    };
    return run_op(op, *device_, DType::kBF16);
  }

 private:
  std::unique_ptr<Device> device_ = make_device("cuda");
  ops::Fp8Copy no_copy_;
};

TEST_F(Fp8Products, AreThoseOfTheRoundedOperands_on_cuda) {
  Rows dy;
  const auto diverted_linear = [&](OpInputs& in) {
    const Tensor apart = in.vars[0].value.like({333, 640});
    const Var y = ops::linear(in.tape, in.vars[0], *in.weights[1], nullptr, {apart, 384});
    for (int64_t row = 0; row < 333; ++row) {
      in.device.compute().copy(y.value.matrix().from(row, 384).data,
                               apart.matrix().from(row, 384).data, int64_t{256} * 2);
    }
    in.tape.on_backward(
        [&dy, grad = y.grad] { dy = reference::to_rows(download(grad->sum()), 640); });
    return std::vector{y};
  };
  const OpResult found =
      run({"", {{kActivation, {333, 768}}, {kWeight, {640, 768}}}, diverted_linear, {}}, true);
  const Rows x = reference::to_rows(found.inputs[0], 768);
  const Rows weight = rounded_to_fp8(reference::to_rows(found.inputs[1], 768), 128);
  const auto product = [](const Rows& rows, const Rows& by) {
    return reference::flatten(reference::linear(rows, by));
  };
  // One rounding to bf16. Operands in bf16 would be ten times as far.
  EXPECT_TRUE(all_close(found.outputs[0], product(rounded_to_fp8(x, 1), weight), 0x1p-8));
  EXPECT_TRUE(
      all_close(found.gradients[0], product(rounded_to_fp8(dy, 1), transpose_of(weight)), 0x1p-8));
  EXPECT_TRUE(all_close(found.gradients[1], product(transpose_of(dy), transpose_of(x)), 1e-5));
}

struct Fp8Experts {
  bool gated = true;
  bool recomputed = false;
  bool apart = false;  // SwiGLU then has a kernel of its own

  OpCase op() const {
    constexpr int64_t kTokens = 300;
    const auto experts = [own = *this](OpInputs& in) {
      // One choice in nine is dropped, and the last expert gets nothing.
      std::vector<int32_t> keys(2 * kTokens);
      for (int32_t i = 0; i < std::ssize(keys); ++i)
        keys[i] = i % 9 == 0 ? -1 : i % 2 * (1 + i % 3 / 2);
      ops::ExpertWeights weights{in.weights[2], in.weights[3]};
      weights.recomputed = own.recomputed;
      if (own.apart) weights.activation.fixed.limit = 1e9;
      const ops::ExpertRows rows = ops::rows_for_experts(
          ops::group_by(Tensor::from_host(in.device, keys).reshaped({kTokens, 2}), 4), weights);
      if (own.gated)
        return std::vector{ops::mix_experts(in.tape, in.vars[0], in.vars[1], rows, weights)};
      const Var outputs = ops::expert_outputs(in.tape, in.vars[0], rows, weights);
      return std::vector{ops::mix_with_diversity(in.tape, {outputs, rows.by_slot.position},
                                                 in.vars[1], ops::Sequences(in.device, {kTokens}),
                                                 in.terms[0])};
    };
    return {"",
            {{kActivation, {kTokens, 256}},
             {kFp32Activation, {kTokens, 2}},
             {kExpertWeight, {4, 768, 256}, 0.06},
             {kExpertWeight, {4, 256, 384}, 0.06}},
            experts,
            {}};
  }
};

void expect_results_within(const OpResult& found, const OpResult& expected, double tolerance) {
  EXPECT_TRUE(all_close(found.outputs[0], expected.outputs[0], 2 * tolerance, tolerance));
  for (size_t i = 0; i < found.gradients.size(); ++i)
    EXPECT_TRUE(all_close(found.gradients[i], expected.gradients[i], 2 * tolerance, tolerance))
        << i;
}

TEST_F(Fp8Products, GiveTheExpertsWithinTheirRounding_on_cuda) {
  for (const bool gated : {true, false}) {
    const OpCase op = Fp8Experts{.gated = gated}.op();
    const OpResult in_fp8 = run(op, true);
    const OpResult in_bf16 = run(op, false);
    // An operand is 2.7% off on average, and a result has up to eight of them.
    expect_results_within(in_fp8, in_bf16, 0.08);
    EXPECT_FALSE(bf16_close(in_fp8.outputs[0], in_bf16.outputs[0]));
    expect_results_within(run(Fp8Experts{gated, true}.op(), true), in_fp8, 0);
    expect_results_within(run(Fp8Experts{gated, false, true}.op(), true), in_fp8, 3 * 0x1p-8);
  }
}

}  // namespace
}  // namespace moiety::test
