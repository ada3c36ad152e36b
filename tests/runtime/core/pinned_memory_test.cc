// What offloading asks of Memory::kHost, which on a GPU is pinned memory.
#include <gmock/gmock.h>

#include <numeric>

#include "runtime/math/arithmetic.h"
#include "tests/support/devices.h"

namespace moiety::test {
namespace {

MOIETY_ON_EACH_DEVICE(PinnedMemory);

Tensor on_host(Device& device, const std::vector<double>& values) {
  return upload(device, values, {std::ssize(values)}).moved_to(Memory::kHost);
}

TEST_P(PinnedMemory, AFillKeepsToItsBytesAndItsTurn) {
  const Tensor values = on_host(device(), {1, 2, 3, 4, 5});
  const Tensor before = values.moved_to(Memory::kDevice);
  values.elements({1, 4}).clear();
  EXPECT_THAT(download(values.moved_to(Memory::kDevice)), testing::ElementsAre(1, 0, 0, 0, 5));
  EXPECT_THAT(download(before), testing::ElementsAre(1, 2, 3, 4, 5));
}

TEST_P(PinnedMemory, ACopyFromHostToHostKeepsToItsBytesAndItsTurn) {
  // More than a GPU takes at once, and no multiple of that.
  std::vector<float> values((1 << 20) + 1001);
  std::iota(values.begin(), values.end(), 1.0F);
  const int64_t count = std::ssize(values);
  const Tensor source = Tensor::from_host(device(), values).moved_to(Memory::kHost);
  const Tensor target = Tensor::zeros(device(), DType::kF32, {count}, Memory::kHost);
  const Range inner{1, count - 1};
  Stream& copying = device().copying();
  copying.wait(device().compute().record());
  copying.copy(target.elements(inner).raw(), source.elements(inner).raw(),
               target.elements(inner).bytes());
  device().compute().wait(copying.record());
  source.clear();
  values.front() = values.back() = 0;
  EXPECT_TRUE(target.to_host<float>() == values);
}

TEST_P(PinnedMemory, AnUploadReachesItAfterEarlierWork) {
  const std::vector<float> values{1, 2, 3};
  const Tensor target = Tensor::zeros(device(), DType::kF32, {3}, Memory::kHost);
  device().compute().upload(target.raw(), values.data(), target.bytes());
  EXPECT_EQ(target.to_host<float>(), values);
}

TEST_P(PinnedMemory, KernelsReadAndWriteIt) {
  std::vector<double> values(1003);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 100);
  const Tensor sum = on_host(device(), values);
  const Tensor narrow(device(), DType::kBF16, sum.shape(), Memory::kHost);
  ops::add_into(sum, sum, upload(device(), values, sum.shape()));
  ops::convert_into(narrow, sum);
  for (double& value : values) value *= 2;
  EXPECT_EQ(download(narrow), values);
}

}  // namespace
}  // namespace moiety::test
