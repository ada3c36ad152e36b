// Instructions on registers alone, each as a function of one lane's values.
#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_map>

#include "runtime/base/dtype.h"
#include "tests/standin/core/findings.h"
#include "tests/standin/ptx/lanes.h"
#include "tests/standin/ptx/steps.h"

namespace moiety::standin::ptx {
namespace {

template <class Function, class... Inputs, size_t... kIndex>
void apply_to_lanes(const Instruction& instruction, const WarpState& warp, Mask lanes,
                    std::index_sequence<kIndex...> /*inputs*/) {
  const std::array inputs{warp.registers[instruction.operands[1 + kIndex]].data()...};
  uint64_t* out = warp.registers[instruction.operands[0]].data();
  const auto apply = [&](int lane) {
    out[lane] = bits_of(Function()(value_in<Inputs>(inputs[kIndex][lane])...));
  };
  if (lanes != ~Mask{0}) return each_lane(lanes, apply);
#pragma GCC ivdep  // a result may replace an input, but only in its own lane
  for (int lane = 0; lane < kWarpSize; ++lane) apply(lane);
}

template <class Function, class Result, class... Inputs>
Instruction::Step step_of(Result (Function::* /*signature*/)(Inputs...) const) {
  return [](const Instruction& instruction, const WarpState& warp, Mask lanes) {
    apply_to_lanes<Function, Inputs...>(instruction, warp, lanes,
                                        std::index_sequence_for<Inputs...>());
  };
}

template <class Half>
void unpack(const Instruction& instruction, const WarpState& warp, Mask lanes) {
  const auto& operands = instruction.operands;
  each_lane(lanes, [&](int lane) {
    const uint64_t whole = warp.registers[operands[2]][lane];
    warp.registers[operands[0]][lane] = static_cast<Half>(whole);
    warp.registers[operands[1]][lane] = static_cast<Half>(whole >> 8 * sizeof(Half));
  });
}

// mma's m16n8k8 in TF32, which reads 11 bits of each operand and truncates its sum. The lanes'
// shares are those of the PTX manual's "Matrix Fragments for mma.m16n8k8".
void multiply_fragments(const Instruction& instruction, const WarpState& warp, Mask lanes) {
  if (lanes != ~Mask{0}) report("some lanes miss an mma in ", Execution::describe(execution.now()));
  const auto bits = [&](int operand, int lane) -> uint64_t& {
    return warp.registers[instruction.operands[operand]][lane];
  };
  const auto tf32 = [&](int operand, int lane) {
    return value_in<float>(bits(operand, lane) & ~0x1fffU);
  };
  std::array<std::array<float, 4>, kWarpSize> sums{};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int column = lane % 4 * 2 + i % 2;
      double sum = value_in<float>(bits(10 + i, lane));
      for (int k = 0; k < 8; ++k)
        sum += double{tf32(4 + i / 2 + k / 4 * 2, lane / 4 * 4 + k % 4)} *
               tf32(8 + k / 4, column * 4 + k % 4);
      const auto nearest = static_cast<float>(sum);
      sums[lane][i] = std::abs(nearest) > std::abs(sum) ? std::nextafter(nearest, 0.0F) : nearest;
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 4; ++i) bits(i, lane) = bits_of(sums[lane][i]);
  }
}

template <class T>
T divisor(T value) {
  if (value == 0) report("a division by zero in ", Execution::describe(execution.now()));
  return value;
}

template <class Integer, class Real>
Integer saturated(Real value) {
  using Limits = std::numeric_limits<Integer>;
  constexpr bool kWide = sizeof(Integer) == 8 || sizeof(Real) == 8;
  if (std::isnan(value))
    return static_cast<Integer>(kWide ? uint64_t{1} << (8 * sizeof(Integer) - 1) : 0);
  if (value >= static_cast<Real>(Limits::max())) return Limits::max();
  return value <= static_cast<Real>(Limits::min()) ? Limits::min() : static_cast<Integer>(value);
}

float fma_rounded_down(float a, float b, float c) {
  const double exact = double{a} * b + c;
  const auto nearest = static_cast<float>(exact);
  if (!(nearest > exact)) return nearest;
  return std::bit_cast<float>(std::bit_cast<int32_t>(nearest) + (nearest > 0 ? -1 : 1));
}

float sum_toward_zero(float a, float b) {
  return a + b < 0 ? -fma_rounded_down(-a, 1, -b) : fma_rounded_down(a, 1, b);
}

float flushed(float value) {
  return std::abs(value) < std::numeric_limits<float>::min() ? std::copysign(0.0F, value) : value;
}

uint32_t permuted_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (uint32_t place = 0; place < 4; ++place, selectors >>= 4U) {
    const auto byte = static_cast<int8_t>((uint64_t{high} << 32U | low) >> 8 * (selectors & 7U));
    const bool spreads_sign = (selectors & 8U) != 0;
    result |= uint32_t{static_cast<uint8_t>(spreads_sign ? byte >> 7 : byte)} << 8 * place;
  }
  return result;
}

uint64_t shifted_left(uint64_t bits, uint32_t count) { return count < 64 ? bits << count : 0; }
uint64_t low_bits(uint32_t count) { return shifted_left(1, count) - 1; }

class ArithmeticTable {
 public:
  ArithmeticTable() {
    define_bits<uint16_t>("b16");
    define_bits<uint32_t>("b32");
    define_bits<uint64_t>("b64");
    define_integer<int16_t, int32_t>("s16");
    define_integer<uint16_t, uint32_t>("u16");
    define_integer<int32_t, int64_t>("s32");
    define_integer<uint32_t, uint64_t>("u32");
    define_integer<int64_t, __int128_t>("s64");
    define_integer<uint64_t, __uint128_t>("u64");
    define_real<float>("f32");
    define_real<double>("f64");
    define_predicates();
    define_others();
  }

  Instruction::Step find(const std::string& name) const {
    const auto found = steps_.find(name);
    return found == steps_.end() ? nullptr : found->second;
  }

 private:
  template <class Function>
  void define(const std::string& name, Function /*function*/) {
    steps_[name] = step_of(&Function::operator());
  }

  // These treat all types alike.
  void define_moves(const std::string& type) {
    define("mov." + type, [](uint64_t a) { return a; });
    define("selp." + type,
           [](uint64_t a, uint64_t b, uint64_t first) { return first != 0 ? a : b; });
  }

  template <class T>
  void define_comparisons(const std::string& type) {
    define("setp.eq." + type, [](T a, T b) { return a == b; });
    define("setp.ne." + type, [](T a, T b) { return a < b || b < a; });  // false for a NaN
    define("setp.lt." + type, [](T a, T b) { return a < b; });
    define("setp.le." + type, [](T a, T b) { return a <= b; });
    define("setp.gt." + type, [](T a, T b) { return a > b; });
    define("setp.ge." + type, [](T a, T b) { return a >= b; });
  }

  template <class T>
  void define_bits(const std::string& type) {
    define_moves(type);
    define("setp.eq." + type, [](T a, T b) { return a == b; });
    define("setp.ne." + type, [](T a, T b) { return a != b; });
    define("and." + type, [](uint64_t a, uint64_t b) { return a & b; });
    define("or." + type, [](uint64_t a, uint64_t b) { return a | b; });
    define("xor." + type, [](uint64_t a, uint64_t b) { return a ^ b; });
    define("not." + type, [](uint64_t a) { return ~a; });
    define("shl." + type, [](uint64_t a, uint32_t count) { return shifted_left(a, count); });
    define("shr." + type,
           [](T a, uint32_t count) { return count < 64 ? uint64_t{a} >> count : 0; });
    define("popc." + type, [](T a) { return std::popcount(a); });
    define("clz." + type, [](T a) { return std::countl_zero(a); });
    define("bfi." + type, [](uint64_t field, uint64_t into, uint8_t first, uint8_t count) {
      const uint64_t mask = shifted_left(low_bits(count), first);
      return (into & ~mask) | (shifted_left(field, first) & mask);
    });
  }

  // Sums and products wrap, and their low bits do not depend on the type.
  template <class T, class Wide>
  void define_integer(const std::string& type) {
    define_moves(type);
    define_comparisons<T>(type);
    define("add." + type, [](uint64_t a, uint64_t b) { return a + b; });
    define("sub." + type, [](uint64_t a, uint64_t b) { return a - b; });
    define("neg." + type, [](uint64_t a) { return -a; });
    define("mul.lo." + type, [](uint64_t a, uint64_t b) { return a * b; });
    define("mad.lo." + type, [](uint64_t a, uint64_t b, uint64_t c) { return a * b + c; });
    define("mul.hi." + type, [](T a, T b) { return static_cast<T>(Wide{a} * b >> 8 * sizeof(T)); });
    define("mul.wide." + type, [](T a, T b) { return Wide{a} * b; });
    define("mad.wide." + type, [](T a, T b, uint64_t c) { return bits_of(Wide{a} * b) + c; });
    define("div." + type, [](T a, T b) { return a / divisor(b); });
    define("rem." + type, [](T a, T b) { return a % divisor(b); });
    define("min." + type, [](T a, T b) { return std::min(a, b); });
    define("max." + type, [](T a, T b) { return std::max(a, b); });
    define("shr." + type, [](T a, uint32_t count) {
      constexpr uint32_t kLast = 8 * sizeof(T) - 1;
      return static_cast<T>(a >> std::min(count, kLast) >> (count > kLast ? 1 : 0));
    });
    // The reader of the result keeps the bits that its own type has.
    for (const char* to : {"s16.", "u16.", "s32.", "u32.", "s64.", "u64."}) {
      define(concat("cvt.", to, type), [](T a) { return a; });
    }
    define("cvt.f32." + type, [](T a) { return static_cast<float>(a); });
    define("cvt.f64." + type, [](T a) { return static_cast<double>(a); });
    define("cvt.rzi." + type + ".f32", [](float a) { return saturated<T>(a); });
    define("cvt.rzi." + type + ".f64", [](double a) { return saturated<T>(a); });
  }

  template <class T>
  void define_real(const std::string& type) {
    define_moves(type);
    define_comparisons<T>(type);
    // The unordered comparisons hold for a NaN.
    define("setp.num." + type, [](T a, T b) { return !std::isunordered(a, b); });
    define("setp.neu." + type, [](T a, T b) { return a != b; });
    define("setp.ltu." + type, [](T a, T b) { return !(a >= b); });
    define("setp.leu." + type, [](T a, T b) { return !(a > b); });
    define("setp.gtu." + type, [](T a, T b) { return !(a <= b); });
    define("setp.geu." + type, [](T a, T b) { return !(a < b); });
    define("add." + type, [](T a, T b) { return a + b; });
    define("sub." + type, [](T a, T b) { return a - b; });
    define("mul." + type, [](T a, T b) { return a * b; });
    define("div." + type, [](T a, T b) { return a / b; });
    define("fma." + type, [](T a, T b, T c) { return std::fma(a, b, c); });
    define("neg." + type, [](T a) { return -a; });
    define("abs." + type, [](T a) { return std::abs(a); });
    define("rcp." + type, [](T a) { return 1 / a; });
    define("sqrt." + type, [](T a) { return std::sqrt(a); });
    define("min." + type, [](T a, T b) { return b < a || std::isnan(a) ? b : a; });
    define("max." + type, [](T a, T b) { return b > a || std::isnan(a) ? b : a; });
    define("cvt.f32." + type, [](T a) { return static_cast<float>(a); });
    define("cvt.f64." + type, [](T a) { return static_cast<double>(a); });
    const std::string twice = type + "." + type;
    define("cvt.rpi." + twice, [](T a) { return std::ceil(a); });
    define("cvt.rmi." + twice, [](T a) { return std::floor(a); });
    define("cvt.sat." + twice, [](T a) { return a > 0 ? std::min(a, T{1}) : 0; });
  }

  // A predicate is 0 or 1, though a constant for true may be any other number.
  void define_predicates() {
    define("mov.pred", [](bool a) { return a; });
    define("not.pred", [](uint64_t a) { return a ^ 1U; });
    define("and.pred", [](uint64_t a, uint64_t b) { return a & b; });
    define("or.pred", [](uint64_t a, uint64_t b) { return a | b; });
    define("xor.pred", [](uint64_t a, uint64_t b) { return a ^ b; });
  }

  void define_others() {
    define("cvta.to.global.u64", [](uint64_t a) { return a; });
    define("fma.rm.f32", [](float a, float b, float c) { return fma_rounded_down(a, b, c); });
    define("add.rz.f32", [](float a, float b) { return sum_toward_zero(a, b); });
    define("ex2.approx.ftz.f32", [](float a) { return a < -126 ? 0 : exp2f(a); });
    define("rcp.approx.ftz.f32", [](float a) { return flushed(1 / flushed(a)); });
    define("rsqrt.approx.ftz.f32", [](float a) { return 1 / std::sqrt(flushed(a)); });
    define("cvt.bf16x2.f32", [](float high, float low) {
      return uint32_t{from_float<BFloat16>(high).bits} << 16U | from_float<BFloat16>(low).bits;
    });
    define("prmt.b32", [](uint32_t a, uint32_t b, uint32_t c) { return permuted_bytes(a, b, c); });
    define("bmsk.clamp.b32",
           [](uint32_t first, uint32_t count) { return shifted_left(low_bits(count), first); });
    define("bfe.u32", [](uint32_t a, uint8_t first, uint8_t count) {
      return first < 32 ? a >> first & low_bits(count) : 0;
    });
    // `mov` with a vector on one side.
    define("pack.b32", [](uint16_t low, uint16_t high) { return uint32_t{high} << 16U | low; });
    define("pack.b64", [](uint32_t low, uint32_t high) { return uint64_t{high} << 32U | low; });
    steps_["mma.m16n8k8.row.col.f32.tf32.tf32.f32"] = multiply_fragments;
    steps_["unpack.b32"] = unpack<uint16_t>;
    steps_["unpack.b64"] = unpack<uint32_t>;
    // Blocks run one after the other, and every access takes effect at once.
    steps_["membar.cta"] = [](const Instruction&, const WarpState&, Mask) {};
  }

  std::unordered_map<std::string, Instruction::Step> steps_;
};

}  // namespace

Instruction::Step arithmetic_step(const std::string& name) {
  return never_destroyed<ArithmeticTable>().find(name);
}

}  // namespace moiety::standin::ptx
