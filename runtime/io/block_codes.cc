#include "runtime/io/block_codes.h"

#include <array>
#include <cmath>

namespace moiety {
namespace {

// Of a format with a sign, an exponent and a mantissa, and no infinity.
template <int kExponentBits, int kMantissaBits>
auto small_floats() {
  constexpr int kMagnitudes = 1 << (kExponentBits + kMantissaBits);
  constexpr int kSteps = 1 << kMantissaBits;
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  std::array<float, size_t{2} * kMagnitudes> values{};
  for (int code = 0; code < kMagnitudes; ++code) {
    const int exponent = code / kSteps;
    const int mantissa = code % kSteps + (exponent > 0 ? kSteps : 0);
    const bool is_nan = code == 0x7f;  // which only FP8 reaches
    values[code] = is_nan ? NAN
                          : std::ldexp(static_cast<float>(mantissa),
                                       std::max(exponent, 1) - kBias - kMantissaBits);
    values[kMagnitudes + code] = -values[code];
  }
  return values;
}

using Pairs = std::array<std::array<float, 2>, 256>;

// What the two 4-bit codes of each byte stand for.
Pairs pairs_of(CodeFormat format) {
  const std::span<const float> values = values_of_codes(format);
  Pairs pairs{};
  for (size_t byte = 0; byte < pairs.size(); ++byte)
    pairs[byte] = {values[byte & 15], values[byte >> 4]};
  return pairs;
}

// Returns the end of what it wrote.
float* decode_pairs(const Pairs& pairs, const uint8_t* bytes, Range columns, float factor,
                    float* next) {
  int64_t column = columns.begin;
  if (column % 2 == 1) *next++ = factor * pairs[bytes[column++ / 2]][1];
  for (const uint8_t* byte = bytes + column / 2; column + 2 <= columns.end; column += 2) {
    const auto [low, high] = pairs[*byte++];
    *next++ = factor * low;
    *next++ = factor * high;
  }
  if (column < columns.end) *next++ = factor * pairs[bytes[column / 2]][0];
  return next;
}

}  // namespace

std::span<const float> values_of_codes(CodeFormat format) {
  static const auto kFp8 = small_floats<4, 3>();
  static const auto kFp4 = small_floats<2, 1>();
  static constexpr std::array<float, 16> kIntegers{-8, -7, -6, -5, -4, -3, -2, -1,
                                                   0,  1,  2,  3,  4,  5,  6,  7};
  if (format == CodeFormat::kE4M3) return kFp8;
  return format == CodeFormat::kE2M1 ? kFp4 : kIntegers;
}

void QuantizedRows::decode(int64_t first, std::span<float> values) const {
  const float* table = values_of_codes(format.codes).data();
  static const Pairs kFp4 = pairs_of(CodeFormat::kE2M1);
  static const Pairs kIntegers = pairs_of(CodeFormat::kInt4);
  const Pairs& pairs = format.codes == CodeFormat::kE2M1 ? kFp4 : kIntegers;
  float* next = values.data();
  int64_t left = std::ssize(values);
  for (int64_t row = first / width, column = first % width; left > 0; ++row, column = 0) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data()) + row * bytes_per_row();
    const float* scale = scales.data() + row * scales_per_row() + column / format.columns;
    const int64_t row_end = smaller(width, column + left);
    left -= row_end - column;
    for (int64_t block_end = round_up(column + 1, format.columns); column < row_end;
         block_end += format.columns) {
      const int64_t end = smaller(block_end, row_end);
      const float factor = *scale++;
      if (format.codes == CodeFormat::kE4M3) {
        for (; column < end; ++column) *next++ = factor * table[bytes[column]];
      } else {
        next = decode_pairs(pairs, bytes, {column, end}, factor, next);
        column = end;
      }
    }
  }
}

}  // namespace moiety
