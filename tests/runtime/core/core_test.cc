#include <gmock/gmock.h>

#include <cmath>
#include <future>
#include <random>

#include "runtime/cuda/column_major.h"
#include "runtime/math/arithmetic.h"
#include "runtime/math/listed_sums.h"
#include "runtime/ops/linear.h"
#include "tests/support/devices.h"
#include "tests/support/reference.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Addresses only: the pool never touches its memory.
struct CountingSource final : MemorySource {
  int64_t room = INT64_MAX;
  int reservations = 0;

  std::byte* reserve(int64_t bytes) override {
    if (bytes > room) return nullptr;
    room -= bytes;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<std::byte*>(static_cast<uintptr_t>(++reservations) << 36U);
  }
  void unreserve(std::byte* /*segment*/, int64_t bytes) override { room += bytes; }
};

TEST(Pool, BlocksNeverOverlapAndAllJoinAgain) {
  CountingSource source;
  Pool pool(source);
  std::mt19937 random(1);
  std::map<std::byte*, int64_t> live;
  for (int round = 0; round < 3000; ++round) {
    if (live.size() > 40 || (!live.empty() && random() % 3 == 0)) {
      const auto victim = std::next(live.begin(), static_cast<int64_t>(random() % live.size()));
      pool.release(victim->first);
      live.erase(victim);
      continue;
    }
    const auto bytes = static_cast<int64_t>(random() % (1U << (random() % 27)));
    const auto [block, added] = live.emplace(pool.allocate(bytes), bytes);
    ASSERT_TRUE(added);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block->first) % Pool::kAlignment, 0U);
    ASSERT_TRUE(std::next(block) == live.end() || block->first + bytes <= std::next(block)->first);
    ASSERT_TRUE(block == live.begin() ||
                std::prev(block)->first + std::prev(block)->second <= block->first);
  }
  for (const auto& [start, bytes] : live) pool.release(start);
  pool.trim();
  EXPECT_EQ(pool.bytes_reserved(), 0);
}

TEST(Pool, TakesNoMoreMemoryOnceWarm) {
  CountingSource source;
  Pool pool(source);
  for (int64_t step = 0; step < 20; ++step) pool.release(pool.allocate((100 << 20) + step * 4096));
  EXPECT_EQ(source.reservations, 1);
}

TEST(Pool, ServesAJobFromWhatItReserved) {
  CountingSource source;
  source.room = 1000 << 20;
  Pool pool(source);
  pool.release(pool.allocate(1));
  EXPECT_FALSE(pool.reserve(1001 << 20));
  ASSERT_TRUE(pool.reserve(1000 << 20));
  for (int tensor = 0; tensor < 10; ++tensor) pool.allocate(100 << 20);
  EXPECT_EQ(source.reservations, 2);
}

TEST(Pool, GivesBackFreeSegmentsBeforeItFails) {
  CountingSource source;
  source.room = 300 << 20;
  Pool pool(source);
  pool.release(pool.allocate(150 << 20));
  EXPECT_NE(pool.allocate(290 << 20), nullptr);
  EXPECT_THAT([&] { pool.allocate(20 << 20); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("asked for 20 MiB")));
}

TEST(CpuStream, RunsBehindTheHostAndHonoursEvents) {
  cpu::CpuDevice device;
  std::promise<void> go;
  std::vector<int> order;
  device.communication().enqueue([&] {
    go.get_future().wait();
    order.push_back(1);
  });
  device.compute().wait(device.communication().record());
  device.compute().enqueue([&] { order.push_back(2); });
  order.push_back(0);
  go.set_value();
  device.compute().synchronize();
  EXPECT_THAT(order, ElementsAre(0, 1, 2));
}

TEST(ColumnMajor, AlignmentCoversAddressStrideAndBatchStep) {
  alignas(256) static std::array<BFloat16, 8> data;
  const auto alignment = [](int offset, int64_t leading, int64_t step) {
    return cuda::ColumnMajorMatrix{&data.at(offset), DType::kBF16, 1, 1, leading, step, false}
        .alignment();
  };
  EXPECT_THAT((std::array{alignment(0, 1024, 0), alignment(1, 1024, 0), alignment(0, 24, 0),
                          alignment(0, 1024, 6)}),
              ElementsAre(256, 2, 16, 4));
}

MOIETY_ON_EACH_DEVICE(Core);

TEST_P(Core, Bf16RoundsToNearestEvenAndKeepsNaN) {
  const std::vector<double> values{
      1 + 0x1p-8, 1 + 3 * 0x1p-8, 1 + 0x1p-8 + 0x1p-20, -2.5, 3.4e38, INFINITY, 0, NAN};
  EXPECT_THAT(
      download(upload(device(), values, {8}, DType::kBF16)),
      ElementsAre(1, 1 + 0x1p-6, 1 + 0x1p-7, -2.5, INFINITY, INFINITY, 0, testing::IsNan()));
}

TEST_P(Core, GemmTakesEveryTransposeWithStridesAndBatches) {
  constexpr int64_t kM = 5;
  constexpr int64_t kN = 3;
  constexpr int64_t kK = 7;
  constexpr int64_t kStride = 20;
  constexpr int64_t kStep = 9;
  const reference::Row a = reference::random_values(8 * kStride, 1);
  const reference::Row b = reference::random_values(8 * kStride, 2);
  for (unsigned variant = 0; variant < 8; ++variant) {
    const bool turn_a = (variant & 1U) != 0;
    const bool turn_b = (variant & 2U) != 0;
    const bool accumulate = (variant & 4U) != 0;
    reference::Row expected = reference::random_values(8 * kStride, 3);
    const std::array tensors{upload(device(), a, {8, kStride}), upload(device(), b, {8, kStride}),
                             upload(device(), expected, {8, kStride})};
    device().compute().gemm({kM,
                             kN,
                             kK,
                             {tensors[0].matrix(), turn_a, kStep},
                             {tensors[1].matrix(), turn_b, kStep},
                             plain(tensors[2].matrix(), kStep),
                             accumulate,
                             2});
    for (int64_t index = 0; index < 2 * kM * kN; ++index) {
      const int64_t base = index / (kM * kN) * kStep;
      const int64_t i = index / kN % kM;
      const int64_t j = index % kN;
      double& sum = expected[base + i * kStride + j];
      if (!accumulate) sum = 0;
      for (int64_t l = 0; l < kK; ++l) {
        sum += a[base + (turn_a ? l * kStride + i : i * kStride + l)] *
               b[base + (turn_b ? j * kStride + l : l * kStride + j)];
      }
    }
    EXPECT_TRUE(all_close(download(tensors[2]), expected, 1e-6)) << variant;
  }
}

TEST_P(Core, SumsOfSquaresCoverEveryTensorInTwoLaunches) {
  const Tensor totals = Tensor::from_host<double>(device(), {1, 2, 3});
  const std::vector<std::vector<Tensor>> tensors{
      {upload(device(), reference::Row(140'001, 2), {140'001}), upload(device(), {}, {0}),
       upload(device(), {3}, {1})},
      {},
      {upload(device(), {1, 2}, {2}), upload(device(), reference::Row(70, 1), {70})}};
  const int64_t before = device().compute().launches();
  ops::add_squares_to_totals(totals, tensors);
  EXPECT_EQ(device().compute().launches() - before, 2);
  EXPECT_EQ(totals.to_host<double>(), (std::vector<double>{1 + 4 * 140'001 + 9, 2, 3 + 75}));
}

TEST_P(Core, ListedSumsTouchOnlyTheirOwnElements) {
  const Tensor values = upload(device(), reference::Row(2100, 7), {2100});
  const Tensor terms = upload(device(), {1, 2, 3, 10, 20, 30}, {2, 3});
  ops::ListedSums sums;
  sums.clear(values.slice({1, 3}));
  sums.clear(values.slice({3, 2090}));
  sums.sum(values.slice({2090, 2092}), terms);
  sums.clear(values.slice({2093, 2099}));
  sums.upload(device());
  sums.launch(device().compute());
  reference::Row expected(2100);
  expected[0] = expected[2092] = expected[2099] = 7;
  expected[2090] = 11;
  expected[2091] = 22;
  EXPECT_EQ(download(values), expected);
}

TEST_P(Core, TapeReportsAParameterAfterItsLastUseAndFreesEverything) {
  ParameterStore store(device(), DType::kF32);
  const Parameter& shared = store.declare({"shared", {1, 1}, 0, 2});
  const Parameter& middle = store.declare({"middle", {1, 1}, 0, 3});
  store.allocate(true);
  for (const Slice& slice : store.value_slices()) initialize(slice, 0);
  const int64_t in_use = device().pool().bytes_in_use();
  Tape tape;
  {
    Var x(upload(device(), {1}, {1, 1}));
    for (const Parameter* weight : {&shared, &middle, &shared}) x = ops::linear(tape, x, *weight);
    x.grad->add(upload(device(), {1}, {1, 1}));
  }
  std::vector<std::pair<std::string, double>> ready;
  tape.backward(
      [&](const Parameter& each) { ready.emplace_back(each.name, download(each.grad())[0]); });
  EXPECT_THAT(ready, ElementsAre(std::pair("middle", 4), std::pair("shared", 12)));
  EXPECT_EQ(device().pool().bytes_in_use(), in_use);
}

TEST(InternalFault, GivesItsFileLineAndStack) {
  const std::string place = concat("core_test.cc:", __LINE__ + 1, ": no 7\n");
  EXPECT_THAT([] { require(false, "no ", 7); },
              testing::ThrowsMessage<std::logic_error>(testing::AllOf(
                  testing::HasSubstr(place), testing::HasSubstr("\n  in testing::Test::Run"))));
}

TEST_P(Core, FreshWeightsHaveTheirDeviationAndTheSameBitsEverywhere) {
  const auto fresh = [](Device& target) {
    ParameterStore store(target, DType::kF32);
    store.declare({"weight", {100, 201}, 0.02F});
    store.allocate(false);
    initialize(store.value_slices()[0], 5);
    return download(store.all()[0].value());
  };
  const std::vector<double> values = fresh(device());
  double sum = 0;
  double squares = 0;
  for (const double value : values) {
    sum += value;
    squares += value * value;
  }
  EXPECT_NEAR(sum / 20100, 0, 5e-4);
  EXPECT_NEAR(std::sqrt(squares / 20100), 0.02, 4e-4);
  EXPECT_EQ(values, fresh(*make_device(kPlainCpu)));
}

}  // namespace
}  // namespace moiety::test
