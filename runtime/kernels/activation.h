#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// GELU, Mish and Swish, in that order.
inline constexpr int kActivations = 3;

// A weighted sum of the curves. Those with a share of 0 cost nothing.
struct ActivationMix {
  float gelu, mish, swish;
  float beta;  // of Swish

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
      const Pack t = 1.0F / (1.0F + where_less(x, 0.0F, 0.0F - x, x) * 0.2316419F);
      const Pack high = (t * 1.330274429F - 1.821255978F) * t + 1.781477937F;
      const Pack tail = ((high * t - 0.356563782F) * t + 0.319381530F) * t * density;
      step = where_less(x, 0.0F, tail, 1.0F - tail) * gelu;
      rise = density * gelu;
    }
    if (mish != 0) {
      // tanh(softplus(x)), which is 1 in fp32 long before e^2x overflows.
      const Pack power = exp(where_less(x, 20.0F, x, 20.0F));
      const Pack square = power * (power + 2.0F);
      const Pack inverse = 1.0F / (square + 2.0F);
      step = step + square * inverse * mish;
      rise = rise + power * inverse * (power + 1.0F) * inverse * (4.0F * mish);
    }
    if (swish != 0) {
      const Pack open = sigmoid(x * beta);
      step = step + open * swish;
      rise = rise + open * (1.0F - open) * (beta * swish);
    }
    return {x * step, step + x * rise};
  }
};

// If `gated`, a row of `in` is `width` inputs and then `width` values that the results multiply.
struct Activate {
  Matrix in, out;
  int64_t width;
  bool gated;
  ActivationMix fixed;
  const float* beta;     // learned, or null
  const float* logits;   // of the shares, [kinds, kCurves], or null
  const int32_t* kinds;  // of each row; null if there is one kind

  MOIETY_SHARED int64_t kind(int64_t row) const { return kinds == nullptr ? 0 : kinds[row]; }

  MOIETY_SHARED ActivationMix mix_of(int64_t row) const {
    ActivationMix mix = fixed;
    if (beta != nullptr) mix.beta = *beta;
    if (logits == nullptr) return mix;
    const float* own = logits + kind(row) * kActivations;
    const float top = fmaxf(own[0], fmaxf(own[1], own[2]));
    const float gelu = expf(own[0] - top);
    const float mish = expf(own[1] - top);
    const float swish = expf(own[2] - top);
    const float total = gelu + mish + swish;
    return {gelu / total, mish / total, swish / total, mix.beta};
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const ActivationMix mix = mix_of(row);
    const auto* x = team.row(in, row);
    team.each(width, [&](auto at) {
      const auto value = mix.at(at.load(x)).value;
      at.store(team.row(out, row), gated ? value * at.load(x + width) : value);
    });
  }
};

// The parts are fp32, with a row for each row, and absent if they are not wanted. Those of the
// logits start as zeros.
struct ActivateBackward {
  Activate forward;
  Matrix dout, din, dbeta_parts, dlogit_parts;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const int64_t width = forward.width;
    const ActivationMix mix = forward.mix_of(row);
    const auto* x = team.row(forward.in, row);
    const auto* dy = team.row(dout, row);
    const auto dvalue = [&](auto at) {
      return forward.gated ? at.load(dy) * at.load(x + width) : at.load(dy);
    };
    team.each(width, [&](auto at) {
      const auto point = mix.at(at.load(x));
      at.store(team.row(din, row), dvalue(at) * point.slope);
      if (forward.gated) at.store(team.row(din, row) + width, at.load(dy) * point.value);
    });
    if (dbeta_parts.present()) {
      team.set(dbeta_parts.fp32_row(row), mix.swish * team.sum(width, [&](auto at) {
        const auto input = at.load(x);
        // The sigmoid's slope is even, and on the negative side nothing cancels.
        const auto scaled = input * mix.beta;
        const auto open = sigmoid(where_less(scaled, 0.0F, scaled, 0.0F - scaled));
        return dvalue(at) * input * input * open * (1.0F - open);
      }));
    }
    if (!dlogit_parts.present()) return;
    float dshares[kActivations];
    float mean = 0;
    for (int which = 0; which < kActivations; ++which) {
      const ActivationMix one = mix.only(which);
      dshares[which] =
          team.sum(width, [&](auto at) { return dvalue(at) * one.at(at.load(x)).value; });
      mean += mix.share(which) * dshares[which];
    }
    float* dlogits = dlogit_parts.fp32_row(row) + forward.kind(row) * kActivations;
    for (int which = 0; which < kActivations; ++which) {
      team.set(dlogits + which, mix.share(which) * (dshares[which] - mean));
    }
  }
};

}  // namespace moiety::kernels
