#pragma once

#include "absl/strings/match.h"
#include "launcher/config/config.pb.h"
#include "runtime/core/device.h"

namespace moiety {

// The TFLOP/s of a rank's device in dense products, by NVIDIA's data sheets. 0 if it is not known.
inline double peak_tflops(const config::Run& run, const Device& device, DType precision) {
  struct Card {
    const char* name;
    double bf16, fp32;
  };
  constexpr std::array kCards{Card{"A1000", 0, 0},        Card{"A100", 312, 19.5},
                              Card{"H100 PCIe", 756, 51}, Card{"NVL", 835, 60},
                              Card{"H100", 989, 67},      Card{"H200", 989, 67},
                              Card{"GB200", 2500, 80},    Card{"B200", 2250, 75}};
  if (run.train().has_peak_tflops()) return run.train().peak_tflops();
  for (const auto& [name, bf16, fp32] : kCards) {
    if (absl::StrContains(device.description(), name))
      return precision == DType::kBF16 ? bf16 : fp32;
  }
  return 0;
}

}  // namespace moiety
