// Muon's work between its GEMMs, on a batch of matrices of one shape. A team takes one row.
#pragma once

#include "runtime/kernels/eight_values.h"
#include "runtime/kernels/held.h"

namespace moiety::kernels {

inline constexpr float kMuonMomentum = 0.95F;

// A matrix to update. A batch is a table of these, so its matrices may lie anywhere.
struct MuonMatrix {
  float* weights;
  float* gradients;
  float* momentum;
  void* copy;  // in the launch's storage type, or null
  float clip, decay, step_size;
};

struct MuonBatch {
  const MuonMatrix* matrices;
  int64_t rows, columns;  // of each

  MOIETY_SHARED MuonMatrix matrix_of(int64_t row) const { return matrices[row / rows]; }
  MOIETY_SHARED int64_t start_of(int64_t row) const { return row % rows * columns; }
};

// Advances the momentum, and leaves Nesterov's direction in place of the gradient.
struct MuonDirection {
  MuonBatch batch;
  float* squares;  // the direction's, summed for each row

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const MuonMatrix matrix = batch.matrix_of(row);
    float* gradients = matrix.gradients + batch.start_of(row);
    float* momenta = matrix.momentum + batch.start_of(row);
    team.set(squares + row, team.sum(batch.columns, [&](auto at) {
      const auto gradient = at.load(gradients) * matrix.clip;
      const auto momentum = at.load(momenta) * kMuonMomentum + gradient;
      const auto direction = gradient + momentum * kMuonMomentum;
      at.store(momenta, momentum);
      at.store(gradients, direction);
      return direction * direction;
    }));
  }
};

// One team for each matrix.
struct MuonNorms {
  const float* squares;
  int64_t rows;
  float* norms;

  MOIETY_SHARED void operator()(const auto& team, int64_t matrix) const {
    const float sum = team.sum(rows, [&](auto at) { return at.load(squares + matrix * rows); });
    team.set(norms + matrix, fmaxf(sqrtf(sum), 1e-7F));
  }
};

// x is the direction over its norm. Clears the gradient.
struct MuonNormalize {
  MuonBatch batch;
  const float* norms;
  Matrix x;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    float* direction = batch.matrix_of(row).gradients + batch.start_of(row);
    const float factor = 1.0F / norms[row / batch.rows];
    team.each(batch.columns, [&](auto at) {
      at.store(team.row(x, row), at.load(direction) * factor);
      at.store(direction, at.fill(0));
    });
  }
};

// Completes symmetric matrices, of which each strip of rows begins at its first diagonal element.
// A team takes kRows rows, and a lane 8 × 8 values.
struct MirrorStrips {
  Matrix values;
  int64_t size, strip;

  static constexpr int64_t kRows = 16;  // which divides `strip`, and fills a sector in bf16

  template <class Stored>
  MOIETY_SHARED void mirror(Stored* matrix, int64_t row, int64_t column) const {
    Stored* to = matrix + row * values.stride + column;
    const Stored* from = matrix + column * values.stride + row;
    if (row + 8 > size || !is_aligned(values)) {
      for (int64_t i = 0; i < 8 * smaller(8, size - row); ++i)
        to[i / 8 * values.stride + i % 8] = from[i % 8 * values.stride + i / 8];
      return;
    }
    EightValues<Stored> patch[8];
    for (int i = 0; i < 8; ++i) patch[i] = EightValues<Stored>::at(from + i * values.stride);
    for (int j = 0; j < 8; ++j) {
      EightValues<Stored> turned;
      for (int i = 0; i < 8; ++i) turned.values[i] = patch[i].values[j];
      turned.store(to + j * values.stride);
    }
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t teams = divide_up(size, kRows);
    const int64_t first = index % teams * kRows;
    auto* matrix = team.row(values, index / teams * size);
    team.each_index(first / strip * strip / 8 * 2,
                    [&](int64_t patch) { mirror(matrix, first + patch % 2 * 8, patch / 2 * 8); });
  }
};

// Replaces A by the factor of a Newton-Schulz step: a I + b A + c A².
struct MuonPolynomial {
  Matrix gram;
  Matrix squared;  // fp32
  int64_t size;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    auto* values = team.row(gram, row);
    const auto diagonal = static_cast<float>(row % size);
    team.each(size, [&](auto at) {
      const auto terms = at.load(values) * -4.7750F + at.load(squared.fp32_row(row)) * 2.0315F;
      at.store(values, where_equal(at.columns(), diagonal, terms + 3.4445F, terms));
    });
  }
};

// Decays the weights, takes the step along x, and writes the working copy if there is one.
struct MuonStep {
  MuonBatch batch;
  Matrix x;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const MuonMatrix matrix = batch.matrix_of(row);
    float* weights = matrix.weights + batch.start_of(row);
    const Matrix copy{matrix.copy, batch.columns, x.dtype};
    const int64_t own = row % batch.rows;
    team.each(batch.columns, [&](auto at) {
      const auto weight =
          at.load(weights) * matrix.decay - at.load(team.row(x, row)) * matrix.step_size;
      at.store(weights, weight);
      if (copy.present()) at.store(team.row(copy, own), weight);
    });
  }
};

}  // namespace moiety::kernels
