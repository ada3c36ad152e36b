#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// Column sums of runs of rows, in row order. A team takes `strip` columns of one of the `parts`
// of one segment, and writes to row segment · parts + part of the fp32 matrix `out`.
struct SumSegments {
  Matrix in, out;
  const int32_t* starts;  // segment s starts at row starts[s] · unit, or at s · unit if null
  int64_t unit, parts, width, strip;
  bool accumulate;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t strips = divide_up(width, strip);
    const int64_t row = index / strips;
    const int64_t column = index % strips * strip;
    const int64_t segment = row / parts;
    const Range whole = starts == nullptr
                            ? Range{segment * unit, (segment + 1) * unit}
                            : Range{starts[segment] * unit, starts[segment + 1] * unit};
    const Range rows = whole.part(row % parts, parts);
    float* sums = out.fp32_row(row) + column;
    team.each(smaller(strip, width - column), [&](auto at) {
      auto total = at.fill(0);
      for (int64_t r = rows.begin; r < rows.end; ++r) {
        total = total + at.load(team.row(in, r) + column);
      }
      at.store(sums, accumulate ? total + at.load(sums) : total);
    });
  }
};

// One sum for each flat row.
struct SumBlocks {
  const float* in;
  float* out;
  int64_t count;
  bool squared;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const float* values = in + row * kFlatWidth;
    team.set(out + row, team.sum(flat_width(count, row), [&](auto at) {
      const auto value = at.load(values);
      return squared ? value * value : value;
    }));
  }
};

// One team for each column of a short fp32 matrix.
struct AddToTotals {
  Matrix values;
  int64_t rows;
  double scale;
  double* totals;

  MOIETY_SHARED void operator()(const auto& team, int64_t column) const {
    team.each_index(1, [&](int64_t) {
      double sum = 0;
      for (int64_t row = 0; row < rows; ++row) sum += values.fp32_row(row)[column];
      totals[column] += scale * sum;
    });
  }
};

}  // namespace moiety::kernels
