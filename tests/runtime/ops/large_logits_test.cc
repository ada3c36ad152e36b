// 16,384 tokens by a vocabulary of 151,936 is more logits than 32 bits can number.
#include <sys/mman.h>

#include <cmath>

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
                kernels::CrossEntropy{spread, targets.data<int32_t>(), nullptr,
                                      losses.data<float>(), kManyWords, 1, 0, true});
  stream.copy(row.raw(), last, row.bytes());

  EXPECT_TRUE(all_close(download(losses), {0, 0, 0, expected.loss}, 1e-5));
  const reference::Row gradient = download(row);
  int64_t wrong = 0;
  for (size_t i = 0; i < gradient.size(); ++i) {
    wrong += std::abs(gradient[i] / expected.dlogits[i] - 1) < 0x1p-7 ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
}

// The kernel guesses its shift from the first columns, and these rows have their largest later.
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
    device().compute().launch(row.grid(),
                              kernels::CrossEntropy{row.matrix(), target.data<int32_t>(), nullptr,
                                                    loss.data<float>(), kWords, 1, 0, true});
    EXPECT_NEAR(download(loss)[0], expected, 1e-5 + late * 0x1p-23);
    EXPECT_NEAR(download(row)[kLate], std::exp(-expected) - 1, 0x1p-8);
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
  ops::head_cross_entropy(tape, x, head, Tensor::from_host(*device, targets), term);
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
