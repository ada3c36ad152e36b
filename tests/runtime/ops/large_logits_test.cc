// 16,384 tokens by a vocabulary of 151,936 is more logits than 32 bits can number.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "runtime/cpu/device.h"
#include "runtime/kernels/cross_entropy.h"
#include "runtime/ops/cross_entropy.h"
#include "tests/support/devices.h"
#include "tests/support/reference.h"

namespace moiety::test {
namespace {

MOIETY_ON_EACH_DEVICE(LargeLogits);

constexpr int64_t kManyTokens = 16384;
constexpr int32_t kManyWords = 151936;
constexpr int32_t kLastTarget = kManyWords - 2;

struct LastRow {
  double loss;
  reference::Row dlogits;

  explicit LastRow(const reference::Row& logits)
      : loss(reference::cross_entropy({logits}, {kLastTarget})) {
    for (const double logit : logits)
      dlogits.push_back(std::exp(logit - logits[kLastTarget] - loss));
    dlogits[kLastTarget] -= 1;
  }
};

// Only four rows are taken, so on the CPU the rest need be no more than addresses.
TEST_P(LargeLogits, TheLastRowLiesBeyondTwoToThe31) {
  constexpr int64_t kBytes = kManyTokens * kManyWords * size_of(DType::kBF16);
  const bool on_gpu = GetParam() == "cuda";
  const Tensor whole(device(), DType::kBF16, {on_gpu ? kManyTokens : 0, kManyWords});
  const std::shared_ptr<void> addresses(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
                                        [](void* start) { munmap(start, kBytes); });
  ASSERT_NE(addresses.get(), MAP_FAILED);
  // Each factor of the last row's offset fits in 32 bits, and their product does not.
  const Matrix spread{on_gpu ? whole.raw() : addresses.get(), (kManyTokens - 1) / 3 * kManyWords,
                      DType::kBF16};
  static_assert((kManyTokens - 1) % 3 == 0 && (kManyTokens - 1) * kManyWords > INT32_MAX);

  const Tensor row =
      upload(device(), reference::random_values(kManyWords, 1, 2), {1, kManyWords}, DType::kBF16);
  const LastRow expected(download(row));
  const Tensor targets = Tensor::from_host<int32_t>(device(), {-1, -1, -1, kLastTarget});
  const Tensor losses(device(), DType::kF32, {4});
  Stream& stream = device().compute();
  for (int64_t i = 0; i < 3; ++i) stream.fill_bytes(spread.from(i).data, 0, row.bytes());
  void* last = static_cast<BFloat16*>(spread.data) + (kManyTokens - 1) * kManyWords;
  stream.copy(last, row.raw(), row.bytes());
  stream.launch({4, kManyWords, DType::kBF16},
                kernels::CrossEntropy{{spread, kManyWords, targets.data<int32_t>(), nullptr,
                                       losses.data<float>(), 1}});
  stream.copy(row.raw(), last, row.bytes());

  EXPECT_TRUE(all_close(download(losses), {0, 0, 0, expected.loss}, 1e-5));
  const reference::Row gradient = download(row);
  int64_t wrong = 0;
  for (size_t i = 0; i < gradient.size(); ++i) {
    wrong += std::abs(gradient[i] / expected.dlogits[i] - 1) < 0x1p-7 ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
}

// The two-pass kernel guesses its shift from the first columns, and these rows have their largest
// later.
TEST_P(LargeLogits, ALateLogitFarAboveTheFirstOnesKeepsItsLoss) {
  constexpr int32_t kWords = kernels::kColumnsForShift + 21;
  constexpr int32_t kLate = kWords - 9;
  for (const double late : {8.0, 40.0, 44.0, 87.0, 90.0, 3000.0}) {
    SCOPED_TRACE(late);
    reference::Row logits = reference::random_values(kWords, 1, 2);
    logits[kLate] = late;
    logits[kLate - 1] = late;
    const Tensor row = upload(device(), logits, {1, kWords}, DType::kBF16);
    const Tensor target = Tensor::from_host<int32_t>(device(), {kLate});
    const Tensor loss(device(), DType::kF32, {1});
    const double expected = reference::cross_entropy({download(row)}, {kLate});
    device().compute().launch(
        row.grid(), kernels::TwoPassCrossEntropy{{row.matrix(), kWords, target.data<int32_t>(),
                                                  nullptr, loss.data<float>(), 1},
                                                 0,
                                                 true});
    EXPECT_NEAR(download(loss)[0], expected, 1e-5 + late * 0x1p-23);
    EXPECT_NEAR(download(row)[kLate], std::exp(-expected) - 1, 0x1p-8);
  }
}

constexpr int32_t kFewWords = 300;  // four quarters of 64, and a rest
constexpr int32_t kTarget = 70;

// The loss of each row and its gradient, from the kernel that reads once.
struct ReadOnce {
  reference::Rows logits, gradients;
  reference::Row losses;

  ReadOnce(Device& device, const reference::Rows& rows, DType dtype, bool leaves_factors) {
    const int64_t count = std::ssize(rows);
    const Tensor values = upload(device, reference::flatten(rows), {count, kFewWords}, dtype);
    logits = reference::to_rows(download(values), kFewWords);
    const Tensor targets = Tensor::from_host(device, std::vector<int32_t>(count, kTarget));
    const Tensor found(device, DType::kF32, {count});
    const Tensor factors = upload(device, reference::Row(count, 1), {count});
    device.compute().launch(
        values.grid(), kernels::CrossEntropy{{values.matrix(), kFewWords, targets.data<int32_t>(),
                                              nullptr, found.data<float>(), 1},
                                             leaves_factors ? factors.data<float>() : nullptr});
    losses = download(found);
    gradients = reference::to_rows(download(values), kFewWords);
    const reference::Row scales = download(factors);
    for (int64_t row = 0; row < count; ++row) {
      for (double& value : gradients[row]) value *= scales[row];
    }
  }
};

// The rises lie on both sides of each of the kernel's limits, and two logits rise almost alike.
TEST_P(LargeLogits, OneReadIsRightHoweverFarALogitIsFromTheTargets) {
  reference::Rows rows;
  for (const double level : {0.0, -20.0, -30.0, -4000.0, 300.0}) {
    for (const double rise : {-200.0, 0.0, 23.5, 24.25, 40.0, 68.0, 70.0, 89.0, 3e4, 3e38}) {
      reference::Row row = reference::random_values(kFewWords, 1);
      for (double& logit : row) logit += level;
      row[kTarget] = level - std::min(0.0, rise);
      const size_t column = rows.size() * 61 % 4 * 64 + rows.size() % 5;
      row[column] = level + std::max(0.0, rise);
      row[kFewWords - 1 - rows.size() % 40] = row[column] - 0.5;
      rows.push_back(row);
    }
  }
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const bool leaves_factors : {false, true}) {
      const ReadOnce found(device(), rows, dtype, leaves_factors);
      for (size_t row = 0; row < rows.size(); ++row) {
        const reference::Row& logits = found.logits[row];
        const double top = std::ranges::max(logits);
        double total = 0;
        for (const double logit : logits) total += std::exp(logit - top);
        const double loss = top - logits[kTarget] + std::log(total);
        EXPECT_NEAR(found.losses[row], loss, 1e-5 + loss * 0x1p-22) << row;
        // A bf16 value is rounded as an exponential, when it is shifted again, and when scaled.
        const double tolerance = dtype == DType::kF32 ? 2e-5 : 3 * 0x1p-8;
        int64_t wrong = 0;
        for (int32_t word = 0; word < kFewWords; ++word) {
          const double wanted = std::exp(logits[word] - top) / total - (word == kTarget ? 1 : 0);
          const double error = std::abs(found.gradients[row][word] - wanted);
          wrong += error <= tolerance * std::abs(wanted) + 1e-30 ? 0 : 1;
        }
        EXPECT_EQ(wrong, 0) << row;
      }
    }
  }
}

TEST_P(LargeLogits, OneReadGivesNoFiniteLossForANanOrAnInfinity) {
  reference::Rows rows;
  for (const double fault : {NAN, INFINITY}) {
    for (const int32_t column : {0, kTarget, kFewWords - 1}) {
      for (const double other : {0, 50, 500}) {
        rows.emplace_back(kFewWords)[column] = fault;
        rows.back()[9] = other;
      }
    }
  }
  rows.emplace_back(kFewWords)[kTarget] = -HUGE_VAL;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const ReadOnce found(device(), rows, dtype, true);
    for (size_t row = 0; row < rows.size(); ++row)
      EXPECT_FALSE(std::isfinite(found.losses[row])) << row;
  }
}

// Integer products share a scale along a sum, which exponentials of rows with very different sums
// would spoil.
TEST(IntegerProducts, KeepTheHeadsGradientOfALikelyTargetBesideAnUnlikelyOne) {
  for (const cpu::Bf16Method method : cpu::supported_bf16_methods(plain_kernels())) {
    cpu::CpuDevice device({.kernels = &plain_kernels(), .bf16 = method});
    constexpr int64_t kRows = 32;
    ParameterStore store(device, DType::kBF16);
    const Parameter& head = store.declare({"head", {64, 16}});
    store.allocate(true);
    reference::Row weights(head.size());
    std::fill_n(weights.begin(), 16, -1.25);  // so word 0 is e^20 times as rare as the others
    overwrite(head.value(), weights);
    const Var x(upload(device, reference::Row(kRows * 16, 1), {kRows, 16}, DType::kBF16));
    std::vector<int32_t> targets(kRows, 1);
    targets[0] = 0;
    Tape tape;
    ops::head_cross_entropy(tape, x, head, Tensor::from_host(device, targets),
                            {Tensor::zeros(device, DType::kF64, {1})});
    tape.backward();
    EXPECT_NEAR(download(head.grad()).back(), kRows / 63.0, 0.01);
  }
}

TEST(LargeHead, GivesTheLastRowsLossAndGradient_on_cuda) {
  const std::unique_ptr<Device> device = make_device("cuda");
  if (!device) GTEST_SKIP() << "this machine has no cuda";
  constexpr int64_t kWidth = 16;
  ParameterStore store(*device, DType::kBF16);
  const Parameter& head = store.declare({"head", {kManyWords, kWidth}});
  store.allocate(true);
  overwrite(head.value(), reference::random_values(head.size(), 1, 0.3));
  const Var x(upload(*device, reference::random_values(kManyTokens * kWidth, 2),
                     {kManyTokens, kWidth}, DType::kBF16));
  std::vector<int32_t> targets(kManyTokens, kernels::kNone);
  targets.back() = kLastTarget;
  const LossTerm term{Tensor::zeros(*device, DType::kF64, {1})};
  Tape tape;
  ops::head_cross_entropy(tape, x, {head, kManyTokens}, Tensor::from_host(*device, targets), term);
  tape.backward();

  const Range last{kManyTokens - 1, kManyTokens};
  const reference::Rows weights = reference::to_rows(download(head.value()), kWidth);
  const LastRow expected(reference::linear(download(x.value.slice(last)), weights));
  reference::Row dx(kWidth);
  for (size_t word = 0; word < weights.size(); ++word)
    dx = reference::add(dx, weights[word], expected.dlogits[word]);
  EXPECT_TRUE(all_close(term.total.to_host<double>(), {expected.loss}, 0x1p-8));
  EXPECT_TRUE(all_close(download(x.grad->take().slice(last)), dx, 8 * 0x1p-8));
}

}  // namespace
}  // namespace moiety::test
