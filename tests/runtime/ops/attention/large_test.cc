// cuDNN at the sizes of real training, which only a real GPU has the speed for.
#include "tests/runtime/ops/attention/trial.h"

namespace moiety::test {
namespace {

class LargeAttention : public OnDevice {
 protected:
  void SetUp() override {
    OnDevice::SetUp();
#ifndef MOIETY_WITH_CUDNN
    GTEST_SKIP() << "this moiety was built without cuDNN";
#endif
  }

  static std::vector<AttentionTrial> training_sizes() {
    return {{"OLMoE", {16, 16, 128}, spans_of_lengths({4096, 4096, 4096, 4096})},
            {"Qwen3-30B", {32, 4, 128}, spans_of_lengths({8192})}};
  }

  // Backward takes these a few query heads, or a block of queries, at a time.
  static std::vector<AttentionTrial> long_sequences() {
    return {{"by query head", {8, 1, 128}, spans_of_lengths({16384})},
            {"by block", {2, 1, 128}, spans_of_lengths({49152})},
            {"by block, window", {2, 1, 128}, spans_of_lengths({65536}), {.window = 4000}}};
  }
};
INSTANTIATE_TEST_SUITE_P(, LargeAttention, testing::Values("cuda"),
                         [](const auto& each) { return "on_" + each.param; });

TEST_P(LargeAttention, ValuesMatchFp32Gemms) {
  for (const AttentionTrial& trial : training_sizes()) trial.expect_right(device(), device());
}

TEST_P(LargeAttention, BitsRepeat) {
  for (const AttentionTrial& trial : training_sizes()) trial.expect_same_bits(device(), 8);
}

TEST_P(LargeAttention, LongSequencesMatchFp32GemmsAndRepeat) {
  for (const AttentionTrial& trial : long_sequences()) {
    trial.expect_right(device(), device());
    trial.expect_same_bits(device(), 4);
  }
}

}  // namespace
}  // namespace moiety::test
