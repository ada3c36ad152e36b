#include "tests/support/devices.h"

#include <sanitizer/asan_interface.h>

#include <cmath>

#include "runtime/base/random.h"
#include "runtime/math/arithmetic.h"
#include "tests/support/simulated_attention.h"

#ifdef MOIETY_WITH_CUDA
#include "runtime/cuda/device.h"
#endif

namespace moiety::test {
namespace {

// Fills new memory with NaN, and released memory too, so that a use of either spoils the result.
template <class Base>
class Poisoned : public Base {
 public:
  using Base::Base;

  std::byte* allocate(int64_t bytes) override {
    std::byte* start = Base::allocate(bytes + kGuardBytes);
    this->compute().fill_bytes(start, 0xff, bytes + kGuardBytes);
    if constexpr (std::is_same_v<Base, cpu::CpuDevice>) {
      this->compute().enqueue([=] { ASAN_POISON_MEMORY_REGION(start + bytes, kGuardBytes); });
    }
    return start;
  }

  void release(std::byte* start, int64_t bytes) override {
    if constexpr (std::is_same_v<Base, cpu::CpuDevice>) {
      this->compute().enqueue([=] { ASAN_UNPOISON_MEMORY_REGION(start + bytes, kGuardBytes + 8); });
    }
    this->compute().fill_bytes(start, 0xff, bytes);
    Base::release(start, bytes + kGuardBytes);
  }

 private:
  static constexpr int64_t kGuardBytes = 64;
};

// The CPU's kernels, on work that is cut as for a GPU but into tiles so small that small cases
// cross their edges. It also takes the ops' GPU branches through the sanitizers.
class GpuTiles final : public Poisoned<cpu::CpuDevice> {
 public:
  GpuTiles()
      : Poisoned(cpu::Options{.bf16 = cpu::Bf16Method::kWidened,
                              .tiling = {.small_tasks = false,
                                         .expert_rows = 24,
                                         .attention_queries = 16,
                                         .logits = 1,
                                         .attention_scores = 1,
                                         .tensor_cores = true,
                                         .grouped_gemm = true}}) {}
  FusedAttention* fused_attention() override { return &attention_; }

 private:
  SimulatedAttention attention_{compute()};
};

cpu::Options cpu_options(const cpu::KernelTable* table) {
#ifdef __SANITIZE_THREAD__
  constexpr int kThreads = 1;  // ThreadSanitizer cannot see OpenMP's barriers
#else
  constexpr int kThreads = 2;
#endif
  // Small tiles, so that small cases cross their edges.
  Tiling tiling = kCpuTiling;
  tiling.expert_rows = 8;
  tiling.attention_queries = 16;
  tiling.logits = 1;
  tiling.attention_scores = 1;
  return {.threads = kThreads, .kernels = table, .tiling = tiling};
}

}  // namespace

const std::vector<std::string>& device_names() {
  static const std::vector<std::string> kNames{kPlainCpu, "avx512", "gpu_tiles", "cuda"};
  return kNames;
}

std::unique_ptr<Device> make_device(const std::string& name) {
  using Cpu = Poisoned<cpu::CpuDevice>;
  if (name == "gpu_tiles") return std::make_unique<GpuTiles>();
#ifdef MOIETY_WITH_CUDA
  if (name == "cuda" && cuda::find_gpus().gpus > 0) {
    // The stand-in watches each tensor itself, and would take poison for values.
    if (cuda::on_new_device != nullptr) return std::make_unique<cuda::CudaDevice>(0);
    return std::make_unique<Poisoned<cuda::CudaDevice>>(0);
  }
#endif
  for (const cpu::KernelTable* table : cpu::supported_kernel_tables()) {
    if (name == (table == &plain_kernels() ? kPlainCpu : "avx512")) {
      return std::make_unique<Cpu>(cpu_options(table));
    }
  }
  return nullptr;
}

std::unique_ptr<cpu::CpuDevice> make_jittery_cpu(uint64_t seed) {
  cpu::Options options = cpu_options(cpu::supported_kernel_tables().front());
  options.threads = 1;
  // Each stream has its own copy of this function, and so of the counter.
  options.before_each_job = [seed, jobs = uint64_t{0}]() mutable {
    const uint64_t bits = random_bits(seed, jobs++);
    if (bits % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(bits / 32 % 500));
  };
  return std::make_unique<Poisoned<cpu::CpuDevice>>(options);
}

Tensor upload(Device& device, const std::vector<double>& values, const Shape& shape, DType dtype) {
  const std::vector<float> singles(values.begin(), values.end());
  return ops::converted(Tensor::from_host(device, singles), dtype).reshaped(shape);
}

std::vector<double> download(const Tensor& tensor) {
  const std::vector<float> singles = ops::converted(tensor, DType::kF32).to_host<float>();
  return {singles.begin(), singles.end()};
}

void overwrite(const Tensor& tensor, const std::vector<double>& values) {
  ops::convert_into(tensor, upload(tensor.device(), values, tensor.shape()));
}

testing::AssertionResult all_close(const std::vector<double>& actual,
                                   const std::vector<double>& expected, double tolerance,
                                   std::optional<double> rms_tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  double largest = 0;
  for (const double value : expected) largest = std::fmax(largest, std::abs(value));
  double squared_errors = 0;
  double squares = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!(std::abs(actual[i] - expected[i]) <= tolerance * largest)) {
      return testing::AssertionFailure() << "value " << i << " is " << actual[i] << ", not "
                                         << expected[i] << " (the largest is " << largest << ")";
    }
    squared_errors += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    squares += expected[i] * expected[i];
  }
  const double bound = rms_tolerance.value_or(tolerance);
  if (std::sqrt(squared_errors) > bound * std::sqrt(squares)) {
    return testing::AssertionFailure()
           << "the relative RMS error is " << std::sqrt(squared_errors / squares) << ", above "
           << bound;
  }
  return testing::AssertionSuccess();
}

}  // namespace moiety::test
