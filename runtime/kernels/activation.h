#pragma once

#include "runtime/kernels/expert_block.h"

namespace moiety::kernels {

// GELU, Mish and Swish, in that order.
inline constexpr int kActivations = 3;

// A weighted sum of the curves. Those with a share of 0 cost nothing.
struct ActivationMix {
  float gelu, mish, swish;
  float beta;  // of Swish
  // As in gpt-oss: inputs are at most `limit`, and the values that a gate multiplies are within
  // ±limit and then get `offset` added.
  float limit = kInfinity;
  float offset = 0;
  float cubic = 0;  // Swish takes the sigmoid of beta · (x + cubic · x³), as GELU does by tanh
  bool squared_relu = false;  // added to the others

  template <class Pack>
  struct Point {
    Pack value, slope;
  };

  MOIETY_SHARED float share(int which) const {
    return which == 0 ? gelu : which == 1 ? mish : swish;
  }
  MOIETY_SHARED ActivationMix only(int which) const {
    return {which == 0 ? 1.0F : 0.0F, which == 1 ? 1.0F : 0.0F, which == 2 ? 1.0F : 0.0F, beta};
  }

  // Each curve is x times a soft step.
  template <class Pack>
  MOIETY_SHARED Point<Pack> at(const Pack& x) const {
    Pack step = 0.0F;
    Pack rise = 0.0F;  // the step's derivative
    if (gelu != 0) {
      // The normal distribution's tail, within 1e-7: Abramowitz and Stegun, 26.2.17.
      const Pack density = exp(x * x * -0.5F) * 0.39894228F;
      const Pack t = reciprocal(1.0F + where_less(x, 0.0F, 0.0F - x, x) * 0.2316419F);
      const Pack high = (t * 1.330274429F - 1.821255978F) * t + 1.781477937F;
      const Pack tail = ((high * t - 0.356563782F) * t + 0.319381530F) * t * density;
      step = where_less(x, 0.0F, tail, 1.0F - tail) * gelu;
      rise = density * gelu;
    }
    if (mish != 0) {
      // tanh(softplus(x)), which is 1 in fp32 long before e^2x overflows.
      const Pack power = exp(where_less(x, 20.0F, x, 20.0F));
      const Pack square = power * (power + 2.0F);
      const Pack inverse = reciprocal(square + 2.0F);
      step = step + square * inverse * mish;
      rise = rise + power * inverse * (power + 1.0F) * inverse * (4.0F * mish);
    }
    if (swish != 0) {
      const Pack bend = x * cubic * x;
      const Pack open = sigmoid(x * beta * (1.0F + bend));
      step = step + open * swish;
      rise = rise + open * (1.0F - open) * (beta * swish) * (1.0F + bend * 3.0F);
    }
    if (squared_relu) {
      step = step + where_less(x, 0.0F, 0.0F, x);
      rise = rise + where_less(x, 0.0F, 0.0F, 1.0F);
    }
    return {x * step, step + x * rise};
  }
};

// If `gated`, a row of `in` is `width` inputs and then `width` values that the results multiply.
// In a block of experts, each slot has its own bias, beta and logits, and the result is multiplied
// by the row's gate. SwiGlu is the faster case that most models need.
struct Activate {
  Matrix in, out;
  int64_t width;
  bool gated;
  ActivationMix fixed;
  const float* beta;     // learned, or null
  const float* logits;   // of the shares, [kinds or slots, kActivations], or null
  const int32_t* kinds;  // of each row; null if there is one kind
  ExpertBlock block = {};
  const float* biases = nullptr;  // added to `in`, [slots, its width]; may be null

  // Without a gate, the two are the same.
  template <class Pack>
  struct Inputs {
    Pack input, other;
  };

  // What a row's columns share.
  template <class T>
  struct Row {
    const T* x;
    const float* bias;
    int64_t first_other;
    ActivationMix mix;

    // Both loads come before any branch, so that a GPU waits for them together.
    MOIETY_SHARED auto raw(auto at) const {
      const Inputs<decltype(at.load(x))> plain{at.load(x), at.load(x + first_other)};
      if (bias == nullptr) return plain;
      return decltype(plain){plain.input + at.load(bias),
                             plain.other + at.load(bias + first_other)};
    }
    // A NaN stays one.
    template <class Pack>
    MOIETY_SHARED Pack capped(const Pack& value) const {
      return where_less(mix.limit, value, mix.limit, value);
    }
    template <class Pack>
    MOIETY_SHARED Pack factor(const Pack& value) const {
      return where_less(value, -mix.limit, -mix.limit, capped(value)) + mix.offset;
    }
  };

  MOIETY_SHARED int64_t kind(int64_t row) const { return kinds == nullptr ? 0 : kinds[row]; }

  MOIETY_SHARED ActivationMix mix_of(int64_t row, int64_t slot) const {
    ActivationMix mix = fixed;
    if (beta != nullptr) mix.beta = beta[slot];
    if (logits == nullptr) return mix;
    const float* own = logits + (slot + kind(row)) * kActivations;
    const float top = fmaxf(own[0], fmaxf(own[1], own[2]));
    const float gelu = expf(own[0] - top);
    const float mish = expf(own[1] - top);
    const float swish = expf(own[2] - top);
    const float total = gelu + mish + swish;
    return {gelu / total, mish / total, swish / total, mix.beta};
  }

  template <class T>
  MOIETY_SHARED Row<T> describe(const T* x, int64_t row) const {
    const bool by_slot = biases != nullptr || beta != nullptr || logits != nullptr;
    const int64_t slot = by_slot ? block.slot(row) : 0;
    return {x, biases == nullptr ? nullptr : biases + slot * (gated ? 2 : 1) * width,
            gated ? width : 0, mix_of(row, slot)};
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    if (block.skips(index)) return;
    const auto row = describe(team.row(in, index), index);
    const float scale = block.gate(index);
    team.each(width, [&](auto at) {
      const auto [input, other] = row.raw(at);
      const auto factor = gated ? row.factor(other) : at.fill(1);
      at.store(team.row(out, index), row.mix.at(row.capped(input)).value * scale * factor);
    });
  }
};

// It rebuilds `forward.out`, if that is given. That may be `dout`, and `din` may be `forward.in`.
struct ActivateBackward {
  Activate forward;
  Matrix dout, din;
  float* dgates = nullptr;  // for each choice, if the block has gates

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    if (forward.block.skips(index)) return;
    const int64_t width = forward.width;
    const auto row = forward.describe(team.row(forward.in, index), index);
    const float scale = forward.block.gate(index);
    const float limit = row.mix.limit;
    const auto* dy = team.row(dout, index);

    auto* dx = team.row(din, index);
    auto* rebuilt = forward.out.present() ? team.row(forward.out, index) : nullptr;
    const float dscale = team.sum(width, [&](auto at) {
      const auto incoming = at.load(dy);
      const auto [input, other] = row.raw(at);
      const auto factor = forward.gated ? row.factor(other) : at.fill(1);
      const auto point = row.mix.at(row.capped(input));
      const auto scaled = incoming * scale;
      at.store(dx, where_less(limit, input, 0.0F, scaled * factor * point.slope));
      if (forward.gated) {
        at.store(dx + width, where_less(limit, other, 0.0F,
                                        where_less(other, -limit, 0.0F, scaled * point.value)));
      }
      if (rebuilt != nullptr) at.store(rebuilt, point.value * scale * factor);
      return incoming * point.value * factor;
    });
    if (dgates != nullptr) team.set(dgates + forward.block.choice(index), dscale);
  }
};

// Each row's share of the gradients of a learned curve, which has no limit. The parts are fp32, and
// absent if they are not wanted. Those of the logits start as zeros if there are kinds.
struct LearnedCurveBackward {
  Activate forward;
  Matrix dout, dbeta_parts, dlogit_parts;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    if (forward.block.skips(index)) return;
    const auto row = forward.describe(team.row(forward.in, index), index);
    const float scale = forward.block.gate(index);
    const int64_t width = forward.width;
    const ActivationMix& mix = row.mix;
    const auto dvalue = [&](auto at) {
      const auto incoming = at.load(team.row(dout, index)) * scale;
      return forward.gated ? incoming * row.raw(at).other : incoming;
    };
    if (dbeta_parts.present()) {
      team.set(dbeta_parts.fp32_row(index), mix.swish * team.sum(width, [&](auto at) {
        const auto input = row.raw(at).input;
        // The sigmoid's slope is even, and on the negative side nothing cancels.
        const auto scaled = input * mix.beta;
        const auto open = sigmoid(where_less(scaled, 0.0F, scaled, 0.0F - scaled));
        return dvalue(at) * input * input * open * (1.0F - open);
      }));
    }
    if (!dlogit_parts.present()) return;
    float dshares[kActivations];
    float mean = 0;
    MOIETY_UNROLL
    for (int which = 0; which < kActivations; ++which) {
      const ActivationMix one = mix.only(which);
      dshares[which] =
          team.sum(width, [&](auto at) { return dvalue(at) * one.at(row.raw(at).input).value; });
      mean += mix.share(which) * dshares[which];
    }
    float* dlogits = dlogit_parts.fp32_row(index) + forward.kind(index) * kActivations;
    for (int which = 0; which < kActivations; ++which) {
      team.set(dlogits + which, mix.share(which) * (dshares[which] - mean));
    }
  }
};

}  // namespace moiety::kernels
