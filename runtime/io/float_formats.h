// Conversions on the host between fp32 and the 16-bit formats of weight files.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace moiety {

enum class FloatFormat : uint8_t { kF32, kBF16, kF16 };

constexpr int64_t bytes_of_one(FloatFormat format) { return format == FloatFormat::kF32 ? 4 : 2; }

// `bytes` need not be aligned, and hold as many numbers as `values`.
void decode_floats(FloatFormat format, std::string_view bytes, std::span<float> values);

bool all_finite(std::span<const float> values);

// Rounds to nearest, ties to even. False if a value is not finite afterwards.
bool encode_floats(FloatFormat format, std::string_view fp32_bytes, std::span<char> bytes);

}  // namespace moiety
