#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/core/tensor.h"
#include "runtime/cpu/device.h"

namespace moiety::test {

// The kernels that every processor of this architecture runs.
#ifdef __aarch64__
inline constexpr const char* kPlainCpu = "neon";
#else
inline constexpr const char* kPlainCpu = "avx2";
#endif
inline const cpu::KernelTable& plain_kernels() { return *cpu::supported_kernel_tables().back(); }

// That one, "avx512", "gpu_tiles" and "cuda".
const std::vector<std::string>& device_names();

// Null if this machine lacks it. Its new memory is full of NaN.
std::unique_ptr<Device> make_device(const std::string& name);

// The same, for the widest vectors here, with streams that pause at random.
std::unique_ptr<cpu::CpuDevice> make_jittery_cpu(uint64_t seed);

// A suite of tests that run on every device: see MOIETY_ON_EACH_DEVICE.
class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    device_ = make_device(GetParam());
    if (!device_) GTEST_SKIP() << "this machine has no " << GetParam();
  }
  Device& device() { return *device_; }

 private:
  std::unique_ptr<Device> device_;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define MOIETY_ON_EACH_DEVICE(Suite)                                                   \
  using Suite = ::moiety::test::OnDevice;                                              \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(::moiety::test::device_names()), \
                           [](const auto& each) { return "on_" + each.param; })
// NOLINTEND(bugprone-macro-parentheses)

// To and from either floating type.
Tensor upload(Device& device, const std::vector<double>& values, const Shape& shape,
              DType dtype = DType::kF32);
std::vector<double> download(const Tensor& tensor);
void overwrite(const Tensor& tensor, const std::vector<double>& values);

// No error is above `tolerance` times the largest expected value, and the errors' root mean square
// is not above `rms_tolerance` (by default the same) times that of the expected values. The second
// bound sees an error that is small beside the largest value but is everywhere.
testing::AssertionResult all_close(const std::vector<double>& actual,
                                   const std::vector<double>& expected, double tolerance,
                                   std::optional<double> rms_tolerance = std::nullopt);

// For a result that was rounded a few times to the 8 bits of bf16.
inline testing::AssertionResult bf16_close(const std::vector<double>& actual,
                                           const std::vector<double>& expected) {
  return all_close(actual, expected, 8 * 0x1p-8, 3 * 0x1p-8);
}

}  // namespace moiety::test
