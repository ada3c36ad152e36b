// Setting and updating weights, over flat rows.
#pragma once

#include "runtime/base/random.h"
#include "runtime/kernels/team.h"

namespace moiety::kernels {

// Either `deviation` is 0 and every value is `constant`, or the values are random with mean 0.
// `first` is the index of the first of them in the whole tensor.
struct Initialize {
  Matrix values;
  int64_t count, first;
  uint64_t key;
  float constant, deviation;
  bool uniform = false;  // between minus and plus `deviation`, in place of normal

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    auto* out = team.row(values, row);
    team.each_index(flat_width(count, row), [&](int64_t column) {
      const int64_t index = first + row * kFlatWidth + column;
      out[column] = from_float<std::remove_pointer_t<decltype(out)>>(
          deviation == 0
              ? constant
              : deviation * (uniform ? random_signed(key, index) : random_normal(key, index)));
    });
  }
};

// Clips, updates, writes the working copy (if there is one) and clears the gradient, in one pass.
struct AdamW {
  float* weights;
  float* gradients;
  float* exp_avg;
  float* exp_avg_sq;
  Matrix copy;
  int64_t count;
  float clip, decay;
  float mean_rate, variance_rate;  // 1 - beta
  float step_size, variance_correction, epsilon;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const int64_t first = row * kFlatWidth;
    team.each(flat_width(count, row), [&](auto at) {
      const auto gradient = at.load(gradients + first) * clip;
      auto mean = at.load(exp_avg + first);
      auto variance = at.load(exp_avg_sq + first);
      mean = mean + (gradient - mean) * mean_rate;
      variance = variance + (gradient * gradient - variance) * variance_rate;
      const auto weight = at.load(weights + first) * decay -
                          mean * step_size / (sqrt(variance) * variance_correction + epsilon);
      at.store(weights + first, weight);
      at.store(exp_avg + first, mean);
      at.store(exp_avg_sq + first, variance);
      at.store(gradients + first, at.fill(0));
      if (copy.present()) at.store(team.row(copy, row), weight);
    });
  }
};

// Multiplies weights, and writes the working copy if there is one.
struct ScaleWeights {
  float* weights;
  Matrix copy;
  int64_t count;
  float factor;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    float* values = weights + row * kFlatWidth;
    team.each(flat_width(count, row), [&](auto at) {
      const auto weight = at.load(values) * factor;
      at.store(values, weight);
      if (copy.present()) at.store(team.row(copy, row), weight);
    });
  }
};

// Raises each query's entry to the largest scaled score that it sees. The scores are those of a
// block of queries against a run of keys, for one head after another. Query q sees key
// `diagonal + q` and the `window - 1` before it, as far as the run has them.
struct LargestScores {
  Matrix scores;  // fp32
  int64_t queries, keys, diagonal, window;
  float scale;
  Matrix largest;  // fp32 [heads, queries]

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const int64_t query = row % queries;
    const int64_t end = diagonal + query + 1;
    const int64_t first = smaller(keys, larger(0, end - window));
    const float* seen = scores.fp32_row(row) + first;
    const float top = team.max(larger(0, smaller(end, keys) - first),
                               [&](auto at) { return at.load(seen) * scale; });
    float* entry = largest.fp32_row(row / queries) + query;
    team.each_index(1, [&](int64_t) { *entry = fmaxf(*entry, top); });
  }
};

}  // namespace moiety::kernels
