#pragma once

#include <cstdint>

namespace moiety::cuda {

// Which libraries a GPU may use in bf16, where the build and the card have them.
struct FastPaths {
  enum class Attention : uint8_t { kRepeatable, kFastest, kGemms };

  bool grouped_gemm = true;
  Attention attention = Attention::kRepeatable;
};

}  // namespace moiety::cuda
