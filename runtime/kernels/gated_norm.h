#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// RMSNorm of each group of columns, times the SiLU of a gate. A team takes one group of one row.
struct GatedNorm {
  Matrix in, gates, out;
  const float* weights;
  int32_t groups, size;
  int32_t weight_step;  // from one group to the next: `size`, or 0 if they share their weights
  float epsilon;
  bool gates_first;  // before the norm, as in Mamba-2

  template <class T>
  struct Group {
    const T *in, *gates;
    const float* weights;
    bool gates_first;

    MOIETY_SHARED auto gate(auto at) const {
      const auto input = at.load(gates);
      return input * sigmoid(input);
    }
    // What is normalised.
    MOIETY_SHARED auto input(auto at) const {
      return gates_first ? at.load(in) * gate(at) : at.load(in);
    }
  };

  template <class T>
  MOIETY_SHARED Group<T> group_of(const T* row, const T* gate_row, int64_t group) const {
    return {row + group * size, gate_row + group * size, weights + group * weight_step,
            gates_first};
  }

  MOIETY_SHARED float scale_of(const auto& team, const auto& own) const {
    const float squares = team.sum(size, [&](auto at) {
      const auto input = own.input(at);
      return input * input;
    });
    return inverse_sqrt(squares / static_cast<float>(size) + epsilon);
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t row = static_cast<int32_t>(index) / groups;
    const int64_t group = index - row * groups;
    const auto own = group_of(team.row(in, row), team.row(gates, row), group);
    const float scale = scale_of(team, own);
    team.each(size, [&](auto at) {
      at.store(team.row(out, row) + group * size,
               at.load(own.in) * own.gate(at) * at.load(own.weights) * scale);
    });
  }
};

// `forward.out` has the gradient, which becomes that of `in`. A team takes one group of kRows rows.
struct GatedNormBackward {
  GatedNorm forward;
  Matrix dgates;
  Matrix weight_parts;  // fp32, with a row for each kRows
  int64_t rows;

  static constexpr int64_t kRows = 16;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t size = forward.size;
    const int64_t block = static_cast<int32_t>(index) / forward.groups;
    const int64_t group = index - block * forward.groups;
    float* dweights = weight_parts.fp32_row(block) + group * size;
    team.each(size, [&](auto at) { at.store(dweights, at.fill(0)); });
    for (int64_t row = block * kRows; row < smaller((block + 1) * kRows, rows); ++row) {
      const auto own =
          forward.group_of(team.row(forward.in, row), team.row(forward.gates, row), group);
      auto* gradient = team.row(forward.out, row) + group * size;
      const float scale = forward.scale_of(team, own);
      const float dscale = team.sum(size, [&](auto at) {
        return at.load(gradient) * at.load(own.weights) * at.load(own.in) * own.gate(at);
      });
      // The gradient through the scale is this times what is normalised.
      const float pull = -dscale * scale * scale * scale / static_cast<float>(size);
      team.each(size, [&](auto at) {
        const auto x = at.load(own.in);
        const auto z = at.load(own.gates);
        const auto open = sigmoid(z);
        const auto gate = z * open;
        const auto scaled = at.load(gradient) * scale;
        const auto direct = scaled * at.load(own.weights);
        const auto dproduct = own.gates_first ? direct + x * gate * pull : direct;
        at.store(dweights, at.load(dweights) + scaled * x * gate);
        at.store(gradient, own.gates_first ? dproduct * gate : dproduct * gate + x * pull);
        at.store(team.row(dgates, row) + group * size,
                 dproduct * x * (open + gate * (1.0F - open)));
      });
    }
  }
};

// out = in · sigmoid(gate), element by element. With `dgates`, `out` has the gradient, which
// becomes that of `in`.
struct GateElements {
  Matrix in, gates, out, dgates;
  int64_t width;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    auto* own = team.row(out, row);
    team.each(width, [&](auto at) {
      const auto x = at.load(team.row(in, row));
      const auto open = sigmoid(at.load(team.row(gates, row)));
      if (!dgates.present()) return at.store(own, x * open);
      const auto dx = at.load(own) * open;
      at.store(own, dx);
      at.store(team.row(dgates, row), dx * x * (1.0F - open));
    });
  }
};

}  // namespace moiety::kernels
