#include "launcher/plan/hardware.h"

#include <sched.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "launcher/config/parse.h"
#include "launcher/config/schema.h"
#include "launcher/job/backend.h"
#include "launcher/plan/probes.h"
#include "runtime/cpu/device.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

// The first quartile, since other work on the machine only ever adds time.
constexpr double kTypicalPlace = 0.25;

// All cores run at once, as they would in the job.
config::Hardware measure_this_machine(int ranks) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  const int cores = CPU_COUNT(&allowed);
  cpu::CpuDevice device({.threads = cores});
  constexpr int64_t kSide = 384;
  const auto tflops_in = [&](DType type) {
    const Tensor a = Tensor::zeros(device, type, {cores * kSide, kSide});
    return gemm_flops(a, a.slice({0, kSide}), {200, kTypicalPlace}) / 1e12 / ranks;
  };
  const Tensor big = Tensor::zeros(device, DType::kF32, {2, 16 << 20});
  const double sum_s = seconds_of(device.compute(), {16, kTypicalPlace}, [&] {
    ops::add_into(big.slice({0, 1}), big.slice({0, 1}), big.slice({1, 2}));
  });

  config::Hardware hardware;
  hardware.set_gpu(false);
  hardware.set_threads(std::max(1, cores / ranks));
  hardware.set_ranks_per_host(ranks);
  hardware.set_memory_gib(static_cast<double>(device.memory_bytes()) / (1 << 30) / ranks);
  hardware.set_fp32_tflops(tflops_in(DType::kF32));
  hardware.set_bf16_tflops(tflops_in(DType::kBF16));
  hardware.set_memory_gb_per_s(1.5 * static_cast<double>(big.bytes()) / sum_s / 1e9 / ranks);
  // A message between ranks here is a copy.
  hardware.set_host_link_gb_per_s(hardware.memory_gb_per_s() / 3);
  hardware.set_offload_gb_per_s(hardware.memory_gb_per_s() / 2);
  hardware.set_latency_us(300);
  return hardware;
}

}  // namespace

config::Hardware hardware_named(const std::string& name, int ranks) {
  const std::string known = absl::AsciiStrToLower(name);
  if (known == "here") return measure_this_machine(ranks);
  config::Hardware hardware;
  if (known == "a100") {
    for (const char* setting :
         {"capability=80", "bf16_tflops=250", "fp32_tflops=18", "memory_gb_per_s=1700",
          "host_link_gb_per_s=200", "network_gb_per_s=21", "offload_gb_per_s=24"}) {
      apply_override(setting, hardware);
    }
  } else if (known == "h200") {
    hardware.set_memory_gib(139.8);
    hardware.set_memory_gb_per_s(3900);
  } else if (known == "b200") {
    for (const char* setting :
         {"capability=100", "memory_gib=178", "bf16_tflops=1400", "fp32_tflops=60",
          "memory_gb_per_s=6500", "host_link_gb_per_s=600"}) {
      apply_override(setting, hardware);
    }
  } else if (known != "h100") {
    if (!std::filesystem::exists(name))
      refuse("--hardware needs h100, h200, a100, b200, here or a file, not ", name);
    parse_file(name, hardware);
    if (hardware.ByteSizeLong() == 0) refuse(name, " sets no field of the hardware");
    check_limits(hardware);
  }
  return hardware;
}

std::string hardware_like(const Device& device, int gpu_capability) {
  if (gpu_capability == 0) return "here";
  if (gpu_capability < 90) return "a100";
  if (gpu_capability / 10 == 10) return "b200";
  return absl::StrContains(device.description(), "H200") ? "h200" : "h100";
}

// Arithmetic and memory overlap, but least when they take equally long.
double seconds_for(const DeclaredWork& work, const config::Hardware& hardware) {
  const double bf16 = hardware.bf16_tflops();
  const std::array tflops{hardware.fp32_tflops(), bf16, bf16 * hardware.grouped_share(),
                          bf16 * hardware.attention_share()};
  return real(work.launches) * hardware.launch_us() / 1e6 +
         std::hypot(work.flops / (tflops.at(static_cast<size_t>(work.arithmetic)) * 1e12),
                    work.bytes / (hardware.memory_gb_per_s() * 1e9));
}

Resources resources_of(const config::Hardware& hardware, const config::Run& run, int ranks) {
  const bool gpu = hardware.gpu();
  const int per_host = run.parallel().has_ranks_per_host() ? run.parallel().ranks_per_host()
                                                           : hardware.ranks_per_host();
  const int64_t memory = std::llround(hardware.memory_gib() * (1 << 30));
  const int64_t of_host =
      std::llround(hardware.host_memory_gib() * (1 << 30)) / std::min(ranks, per_host);
  const int64_t host_bytes = usable_host_bytes(run, gpu, gpu ? of_host : memory);
  return {.hosts = hosts_in_blocks(ranks, per_host),
          .precision = precision_of(run, gpu),
          .tiling = gpu ? kGpuTiling : kCpuTiling,
          .workers = gpu ? 1 : hardware.threads(),
          .gpu_capability = gpu ? hardware.capability() : 0,
          .device_bytes = gpu ? usable_gpu_bytes(memory) : host_bytes,
          .host_bytes = host_bytes,
          .whole_host_bytes = gpu ? of_host : memory};
}

}  // namespace moiety
