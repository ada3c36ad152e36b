// Setting and updating weights, over flat rows.
#pragma once

#include "runtime/base/random.h"
#include "runtime/kernels/tables.h"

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
          deviation == 0 ? constant
                         : constant + deviation * (uniform ? random_signed(key, index)
                                                           : random_normal(key, index)));
    });
  }
};

// Clips, updates, writes the working copy (if there is one) and clears the gradient, in one pass
// over all listed tensors.
struct AdamW {
  struct Entry {
    float* weights;
    float* gradients;
    float* exp_avg;
    float* exp_avg_sq;
    void* copy;  // in the launch's storage type, or null
    float clip, decay, step_size, variance_correction;
  };
  using List = Table<Entry, 4 * kFlatWidth>;

  List list;
  float mean_rate, variance_rate;  // 1 - beta
  float epsilon;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const List::Row row = list.find(index);
    const Entry& own = row.entry;
    float* weights = in_global_memory(own.weights) + row.first;
    float* gradients = in_global_memory(own.gradients) + row.first;
    float* means = in_global_memory(own.exp_avg) + row.first;
    float* variances = in_global_memory(own.exp_avg_sq) + row.first;
    const Matrix copy{own.copy, 1};
    team.each(row.width, [&](auto at) {
      const auto gradient = at.load(gradients) * own.clip;
      auto mean = at.load(means);
      auto variance = at.load(variances);
      auto weight = at.load(weights);
      mean = mean + (gradient - mean) * mean_rate;
      variance = variance + (gradient * gradient - variance) * variance_rate;
      weight = weight * own.decay -
               mean * own.step_size / (sqrt(variance) * own.variance_correction + epsilon);
      at.store(weights, weight);
      at.store(means, mean);
      at.store(variances, variance);
      at.store(gradients, at.fill(0));
      if (copy.present()) at.store(team.row(copy, row.first), weight);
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
