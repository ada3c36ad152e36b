#include "launcher/plan/hardware.h"

#include <sched.h>

#include <algorithm>
#include <cmath>

#include "launcher/config/parse.h"
#include "launcher/config/schema.h"
#include "launcher/job/backend.h"
#include "runtime/cpu/device.h"
#include "runtime/ops/arithmetic.h"

namespace moiety {
namespace {

// The first quartile, since other work on the machine only ever adds time.
double typical_seconds(Stream& stream, int repeats, const std::function<void()>& queue_work) {
  std::vector<double> seconds;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const EventPtr start = stream.record();
    queue_work();
    const EventPtr end = stream.record();
    end->synchronize();
    seconds.push_back(end->seconds_since(*start));
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 4];
}

// All cores run at once, as they would in the job.
config::Hardware measure_this_machine(int ranks) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  const int cores = CPU_COUNT(&allowed);
  cpu::CpuDevice device({.threads = cores});
  Stream& stream = device.compute();
  constexpr int64_t kSide = 384;
  const Tensor a = Tensor::zeros(device, DType::kF32, {cores * kSide, kSide});
  const Tensor c = a.like();
  const double product_s = typical_seconds(stream, 300, [&] {
    stream.gemm(
        {a.rows(), kSide, kSide, plain(a.matrix()), transposed(a.matrix()), plain(c.matrix())});
  });
  const Tensor big = Tensor::zeros(device, DType::kF32, {2, 16 << 20});
  const double sum_s = typical_seconds(
      stream, 16, [&] { ops::add_into(big.slice({0, 1}), big.slice({0, 1}), big.slice({1, 2})); });

  config::Hardware hardware;
  hardware.set_gpu(false);
  hardware.set_threads(std::max(1, cores / ranks));
  hardware.set_ranks_per_host(ranks);
  hardware.set_memory_gib(static_cast<double>(device.memory_bytes()) / (1 << 30) / ranks);
  hardware.set_fp32_tflops(2.0 * kSide * static_cast<double>(a.size()) / product_s / 1e12 / ranks);
  hardware.set_bf16_tflops(0.9 * hardware.fp32_tflops());  // it is widened to fp32 first
  hardware.set_memory_gb_per_s(1.5 * static_cast<double>(big.bytes()) / sum_s / 1e9 / ranks);
  // A message between ranks here is a copy.
  hardware.set_host_link_gb_per_s(hardware.memory_gb_per_s() / 3);
  hardware.set_offload_gb_per_s(hardware.memory_gb_per_s() / 2);
  hardware.set_latency_us(300);
  return hardware;
}

}  // namespace

config::Hardware hardware_named(const std::string& name, int ranks) {
  if (name == "here") return measure_this_machine(ranks);
  config::Hardware hardware;
  if (name == "a100") {
    for (const char* setting :
         {"bf16_tflops=250", "fp32_tflops=18", "memory_gb_per_s=1700", "host_link_gb_per_s=200",
          "network_gb_per_s=21", "offload_gb_per_s=24"}) {
      apply_override(setting, hardware);
    }
  } else if (name != "h100") {
    if (!std::filesystem::exists(name))
      refuse("--hardware needs h100, a100, here or a file, not ", name);
    parse_file(name, hardware);
    check_limits(hardware);
  }
  return hardware;
}

Resources resources_of(const config::Hardware& hardware, const config::Run& run, int ranks) {
  const bool gpu = hardware.gpu();
  const bool bf16 =
      run.precision() == config::Precision::AUTO ? gpu : run.precision() == config::Precision::BF16;
  const bool stated = run.memory().has_budget_gib();
  const double gib =
      stated ? run.memory().budget_gib()
             : hardware.memory_gib() * (gpu ? kGpuMemoryPercent : kCpuMemoryPercent) / 100;
  const int per_host = run.parallel().has_ranks_per_host() ? run.parallel().ranks_per_host()
                                                           : hardware.ranks_per_host();
  return {hosts_in_blocks(ranks, per_host), bf16 ? DType::kBF16 : DType::kF32,
          std::llround(gib * (1 << 30)),    gpu ? kGpuTiling : kCpuTiling,
          gpu ? 1 : hardware.threads(),     gpu || stated};
}

}  // namespace moiety
