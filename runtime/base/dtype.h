#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "runtime/base/portable.h"

namespace moiety {

enum class DType : uint8_t { kF32, kBF16, kI32, kF64 };

// Storage only: all arithmetic is fp32.
struct BFloat16 {
  uint16_t bits;
};

// std::bit_cast is not for device code.
template <class To, class From>
MOIETY_SHARED To bit_copy(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

MOIETY_SHARED float to_float(float value) { return value; }

MOIETY_SHARED float to_float(BFloat16 value) {
  return bit_copy<float>(static_cast<uint32_t>(value.bits) << 16U);
}

// Rounds to nearest, ties to even, and keeps a NaN a NaN.
template <class Storage>
MOIETY_SHARED Storage from_float(float value) {
  if constexpr (std::is_same_v<Storage, float>) {
    return value;
  } else {
    const auto bits = bit_copy<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    return {static_cast<uint16_t>(is_nan ? 0x7fffU : (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U)};
  }
}

// All code that treats the types of values differently chooses through this. A new type needs a new
// argument, so none of that code compiles until it has said what to do. Indices and totals count as
// fp32, since kernels read those through typed pointers.
template <class Choice>
MOIETY_SHARED constexpr Choice by_storage(DType dtype, Choice fp32, Choice bf16) {
  switch (dtype) {
    case DType::kBF16:
      return bf16;
    case DType::kF32:
    case DType::kI32:
    case DType::kF64:
      break;
  }
  return fp32;
}

MOIETY_SHARED constexpr int64_t size_of(DType dtype) {
  return dtype == DType::kF64 ? 8 : by_storage(dtype, 4, 2);
}

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, float>) {
    return DType::kF32;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return DType::kBF16;
  } else if constexpr (std::is_same_v<T, int32_t>) {
    return DType::kI32;
  } else {
    static_assert(std::is_same_v<T, double>);
    return DType::kF64;
  }
}

}  // namespace moiety
