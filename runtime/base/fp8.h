// FP8 with block scales, as in DeepSeek-V3: E4M3 codes, and a scale for each run of 128 of them.
#pragma once

#include "runtime/base/dtype.h"

namespace moiety {

inline constexpr int64_t kFp8Block = 128;

// In weights, kFp8Block rows share their scales.
constexpr int64_t fp8_scales_for(int64_t values, bool of_weights) {
  return values / kFp8Block / (of_weights ? kFp8Block : 1);
}

// Rows with no gaps, whose width is a multiple of kFp8Block.
struct Fp8Rows {
  uint8_t* codes = nullptr;
  float* scales = nullptr;

  MOIETY_SHARED bool present() const { return codes != nullptr; }
  Fp8Rows after(int64_t values, bool of_weights = false) const {
    return {codes + values, scales + fp8_scales_for(values, of_weights)};
  }
};

// The operands of a product rows · weightsᵀ.
struct Fp8Operands {
  Fp8Rows rows, weights;

  MOIETY_SHARED bool present() const { return rows.present(); }
};

// The least power of two that brings `largest` within 448, and NaN if that is not finite. With a
// power of two, scaling is exact.
MOIETY_SHARED float fp8_scale(float largest) {
  const uint32_t exponent = (bit_copy<uint32_t>(largest) + 0x1fffffU) >> 23U;
  return bit_copy<float>((exponent < 16 ? 8 : exponent - 8) << 23U) + largest * 0;
}

// The nearest code, ties to even, for a value within 448 or NaN.
MOIETY_SHARED uint32_t e4m3_code(float value) {
  const uint32_t bits = bit_copy<uint32_t>(value) & 0x7fffffffU;
  const uint32_t normal = (bits + 0x7ffffU + (bits >> 20U & 1U) - (120U << 23U)) >> 20U;
  const uint32_t subnormal = bit_copy<uint32_t>(bit_copy<float>(bits) + 0x1p14F) & 0xfU;
  const uint32_t code = bits < 121U << 23U ? subnormal : normal < 0x7fU ? normal : 0x7fU;
  return code | (bit_copy<uint32_t>(value) >> 24U & 0x80U);
}

struct alignas(8) EightCodes {
  uint32_t words[2];

  // `scale` is from fp8_scale.
  static MOIETY_SHARED EightCodes of(const float (&values)[8], float scale) {
    const auto inverse_scale = bit_copy<float>(0x7f000000U - bit_copy<uint32_t>(scale));
    const auto pair = [&](int at) -> uint32_t {
      const float first = values[at] * inverse_scale;
      const float second = values[at + 1] * inverse_scale;
#if __CUDA_ARCH__ >= 890
      uint16_t codes = 0;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
      return codes;
#else
      return e4m3_code(first) | e4m3_code(second) << 8U;
#endif
    };
    return {{pair(0) | pair(2) << 16U, pair(4) | pair(6) << 16U}};
  }

  MOIETY_SHARED uint32_t operator[](int at) const { return words[at / 4] >> at % 4 * 8 & 0xffU; }
  MOIETY_SHARED void store(uint8_t* to) const { *reinterpret_cast<EightCodes*>(to) = *this; }
};

}  // namespace moiety
