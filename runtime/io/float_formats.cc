#include "runtime/io/float_formats.h"

#include <bit>
#include <cstring>
#include <functional>

#include "runtime/base/dtype.h"

namespace moiety {
namespace {

constexpr uint32_t kInfinityBits = 0x7f800000U;
constexpr uint32_t kMagnitudeBits = 0x7fffffffU;

// _Float16 would do, but without F16C each conversion is a library call, ten times slower.
float from_half(uint16_t half) {
  const uint32_t shifted = (half & 0x7fffU) << 13U;
  // The product corrects the exponent's bias, and normalises subnormal numbers.
  const uint32_t magnitude =
      shifted >= 0x7c00U << 13U ? shifted | kInfinityBits
                                : std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  return std::bit_cast<float>(magnitude | (half & 0x8000U) << 16U);
}

uint16_t to_half(uint32_t bits) {
  const uint32_t magnitude = bits & kMagnitudeBits;
  // Adding a half rounds to a multiple of 2^-24, the spacing of subnormal numbers.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
                             std::bit_cast<uint32_t>(0.5F);
  const uint32_t normal = (magnitude - (112U << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
  const uint32_t small = magnitude < 113U << 23U ? subnormal : normal;
  return static_cast<uint16_t>((magnitude >= 143U << 23U ? 0x7c00U : small) |
                               (bits >> 16U & 0x8000U));
}

template <class T>
[[gnu::always_inline]] inline T load_unaligned(const char* bytes, size_t index) {
  T value;
  memcpy(&value, bytes + index * sizeof value, sizeof value);
  return value;
}

template <class Storage>
void decode_each(std::string_view from, std::span<float> values, auto decode) {
  const char* source = from.data();
  float* target = values.data();
  const size_t count = values.size();
#pragma omp simd
  for (size_t i = 0; i < count; ++i) target[i] = decode(load_unaligned<Storage>(source, i));
}

// `infinity` is the format's own, so also the mask of its exponent.
template <class Storage>
bool encode_each(std::string_view from, char* to, uint32_t infinity, auto encode) {
  const char* source = from.data();
  const size_t count = from.size() / sizeof(float);
  uint32_t overflowed = 0;
#pragma omp simd reduction(| : overflowed)
  for (size_t i = 0; i < count; ++i) {
    const Storage stored = encode(load_unaligned<uint32_t>(source, i));
    overflowed |= (stored & infinity) == infinity ? 1U : 0U;
    memcpy(to + i * sizeof stored, &stored, sizeof stored);
  }
  return overflowed == 0;
}

}  // namespace

void decode_floats(FloatFormat format, std::string_view bytes, std::span<float> values) {
  if (format == FloatFormat::kF32) return decode_each<float>(bytes, values, std::identity());
  if (format == FloatFormat::kF16)
    return decode_each<uint16_t>(bytes, values, [](uint16_t bits) { return from_half(bits); });
  decode_each<uint16_t>(bytes, values, [](uint16_t bits) { return to_float(BFloat16{bits}); });
}

bool all_finite(std::span<const float> values) {
  const char* bytes = reinterpret_cast<const char*>(values.data());
  const size_t count = values.size();
  uint32_t found = 0;
#pragma omp simd reduction(| : found)
  for (size_t i = 0; i < count; ++i) {
    found |= (load_unaligned<uint32_t>(bytes, i) & kInfinityBits) == kInfinityBits ? 1U : 0U;
  }
  return found == 0;
}

bool encode_floats(FloatFormat format, std::string_view fp32_bytes, std::span<char> bytes) {
  if (format == FloatFormat::kF32) {
    return encode_each<uint32_t>(fp32_bytes, bytes.data(), kInfinityBits,
                                 [](uint32_t bits) { return bits; });
  }
  if (format == FloatFormat::kF16) {
    return encode_each<uint16_t>(fp32_bytes, bytes.data(), 0x7c00U,
                                 [](uint32_t bits) { return to_half(bits); });
  }
  return encode_each<uint16_t>(fp32_bytes, bytes.data(), kInfinityBits >> 16U, [](uint32_t bits) {
    return from_float<BFloat16>(std::bit_cast<float>(bits)).bits;
  });
}

}  // namespace moiety
