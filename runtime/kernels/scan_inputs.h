// What comes between a recurrent layer's projection and its scan.
#pragma once

#include "runtime/kernels/scan.h"

namespace moiety::kernels {

// A row's place in its document.
struct RowPlace {
  int32_t position;
  int32_t before, after;  // the document's rows in this pass
  int32_t cached;         // where generation keeps its latest rows, or kNone
};

// A causal depthwise convolution of some columns, which it puts side by side.
struct Convolution {
  struct Segment {
    int32_t column, channel, mixed_column, width;
  };
  static constexpr int kSegments = 3;

  Matrix in;
  const RowPlace* places;
  Segment segments[kSegments];
  Matrix weights;       // fp32 [taps, channels]. The last tap is the row's own
  const float* biases;  // may be null
  int32_t taps;
  Matrix history;  // each sequence's last taps - 1 rows of `in`, by position modulo that

  // A team takes one segment of a row, or of a block of them.
  MOIETY_SHARED Segment segment_of(int64_t index) const {
    const int64_t which = index % kSegments;
    return which == 0 ? segments[0] : which == 1 ? segments[1] : segments[2];
  }
  MOIETY_SHARED int64_t row_in_history(const RowPlace& place, int32_t back) const {
    return int64_t{place.cached} * (taps - 1) + (place.position - back) % (taps - 1);
  }
  MOIETY_SHARED const float* weights_for(const Segment& segment, int32_t back) const {
    return weights.fp32_row(taps - 1 - back) + segment.channel;
  }

  MOIETY_SHARED auto sum(const auto& team, auto at, int64_t row, const Segment& segment) const {
    const RowPlace place = places[row];
    auto total = biases == nullptr ? at.fill(0) : at.load(biases + segment.channel);
    for (int32_t back = 0; back < taps && back <= place.position; ++back) {
      const auto* from = back <= place.before ? team.row(in, row - back)
                                              : team.row(history, row_in_history(place, back));
      total = total + at.load(from + segment.column) * at.load(weights_for(segment, back));
    }
    return total;
  }
};

// Followed by SiLU. In backward it turns the gradient in `mixed` into that of the convolution.
struct Convolve {
  Convolution convolution;
  Matrix mixed;  // fp32
  bool backward;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t row = index / Convolution::kSegments;
    const Convolution::Segment segment = convolution.segment_of(index);
    float* own = mixed.fp32_row(row) + segment.mixed_column;
    team.each(segment.width, [&](auto at) {
      const auto sum = convolution.sum(team, at, row, segment);
      const auto open = sigmoid(sum);
      at.store(own, backward ? at.load(own) * open * (1.0F + sum * (1.0F - open)) : sum * open);
    });
  }
};

// A team takes a row.
struct KeepHistory {
  Convolution convolution;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const RowPlace place = convolution.places[row];
    if (place.after >= convolution.taps - 1) return;
    auto* to = team.row(convolution.history, convolution.row_in_history(place, 0));
    team.each(convolution.in.stride,
              [&](auto at) { at.store(to, at.load(team.row(convolution.in, row))); });
  }
};

struct ConvolveBackward {
  Convolution convolution;
  Matrix dsums;  // fp32
  Matrix din;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t row = index / Convolution::kSegments;
    const Convolution::Segment segment = convolution.segment_of(index);
    const int64_t reach = smaller(convolution.places[row].after, convolution.taps - 1);
    team.each(segment.width, [&](auto at) {
      auto total = at.fill(0);
      for (int32_t back = 0; back <= reach; ++back) {
        total = total + at.load(dsums.fp32_row(row + back) + segment.mixed_column) *
                            at.load(convolution.weights_for(segment, back));
      }
      at.store(team.row(din, row) + segment.column, total);
    });
  }
};

// Each block of rows gives its share of the gradients of the weights and the biases.
struct ConvolutionWeightGradients {
  Convolution convolution;
  Matrix dsums;
  int64_t rows;
  Matrix weight_parts, bias_parts;  // fp32, with a row for each block. The second may be absent

  static constexpr int64_t kRows = 16;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t block = index / Convolution::kSegments;
    const Convolution::Segment segment = convolution.segment_of(index);
    const Range own{block * kRows, smaller((block + 1) * kRows, rows)};
    const int32_t taps = convolution.taps;
    team.each(segment.width, [&](auto at) {
      const auto dsum = [&](int64_t row) {
        return at.load(dsums.fp32_row(row) + segment.mixed_column);
      };
      for (int32_t back = 0; back < taps; ++back) {
        auto total = at.fill(0);
        for (int64_t row = own.begin; row < own.end; ++row) {
          if (back <= convolution.places[row].before)
            total =
                total + dsum(row) * at.load(team.row(convolution.in, row - back) + segment.column);
        }
        at.store(weight_parts.fp32_row(block) + (taps - 1 - back) * convolution.weights.stride +
                     segment.channel,
                 total);
      }
      if (!bias_parts.present()) return;
      auto total = at.fill(0);
      for (int64_t row = own.begin; row < own.end; ++row) total = total + dsum(row);
      at.store(bias_parts.fp32_row(block) + segment.channel, total);
    });
  }
};

// Gives DeltaNet's keys a length of 1, and its queries one over the root of their size. A team
// takes one head of either. In backward it goes back through that, in `dmixed`.
struct NormalizeKeys {
  Matrix mixed, dmixed;  // fp32
  float* factors;        // for each team
  int32_t heads, size;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t row = static_cast<int32_t>(index) / (2 * heads);
    const int64_t head = index - row * 2 * heads;
    float* own = mixed.fp32_row(row) + head * size;
    const float squared_length = head < heads ? reciprocal(static_cast<float>(size)) : 1;
    if (!dmixed.present()) {
      const float factor = inverse_sqrt((dot(team, size, own, own) + 1e-6F) / squared_length);
      team.each(size, [&](auto at) { at.store(own, at.load(own) * factor); });
      team.set(factors + index, factor);
      return;
    }
    float* down = dmixed.fp32_row(row) + head * size;
    const float along = dot(team, size, own, down) / squared_length;
    const float factor = factors[index];
    team.each(size,
              [&](auto at) { at.store(down, (at.load(down) - at.load(own) * along) * factor); });
  }
};

// With a step Δ = softplus(a + bias), log α = −exp(rate) Δ. β is the sigmoid of b, or else Δ. A
// team takes a chunk, and a lane one of its heads.
struct ScanGates {
  Scan scan;
  Matrix a, b;  // with a column for each head. b is absent without the delta rule
  const float *step_biases, *log_rates;
  float least_step, most_step;

  struct Step {
    float size, slope;
  };

  MOIETY_SHARED Step step_of(const auto& team, int64_t row, int64_t head) const {
    const float input = to_float(team.row(a, row)[head]) + step_biases[head];
    const float size = input > 20 ? input : log1pf(expf(input));
    if (size < least_step) return {least_step, 0};
    return size > most_step ? Step{most_step, 0} : Step{size, 1 / (1 + expf(-input))};
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const ScanChunk chunk = scan.chunks[index];
    team.each_index(scan.heads, [&](int64_t head) {
      const float rate = expf(log_rates[head]);
      float sum = 0;
      for (int64_t row = chunk.first; row < chunk.first + chunk.rows; ++row) {
        const float step = step_of(team, row, head).size;
        scan.logs[head * scan.rows + row] = sum -= rate * step;
        scan.betas[head * scan.rows + row] =
            b.present() ? 1 / (1 + expf(-to_float(team.row(b, row)[head]))) : step;
      }
    });
  }
};

struct ScanGatesBackward {
  ScanGates forward;
  const float *dlogs, *dbetas, *dskips;  // the last may be null
  float* parts;                          // [3, chunks, heads]: of the biases, rates and skips
  void *da, *db;                         // with the strides of a and b

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const Scan& scan = forward.scan;
    const ScanChunk chunk = scan.chunks[index];
    team.each_index(scan.heads, [&](int64_t head) {
      const auto write = [&](void* to, int64_t row, float value) {
        auto* own = team.row(Matrix{to, forward.a.stride}, row) + head;
        *own = from_float<std::remove_pointer_t<decltype(own)>>(value);
      };
      const float rate = expf(forward.log_rates[head]);
      float dlog = 0;
      float dbias = 0;
      float drate = 0;
      float dskip = 0;
      for (int64_t row = chunk.first + chunk.rows - 1; row >= chunk.first; --row) {
        const int64_t at = head * scan.rows + row;
        const ScanGates::Step step = forward.step_of(team, row, head);
        dlog += dlogs[at];
        const float dinput = ((db == nullptr ? dbetas[at] : 0) - rate * dlog) * step.slope;
        write(da, row, dinput);
        if (db != nullptr) write(db, row, dbetas[at] * scan.betas[at] * (1 - scan.betas[at]));
        dbias += dinput;
        drate -= dlog * rate * step.size;
        if (dskips != nullptr) dskip += dskips[at];
      }
      const int64_t each = int64_t{scan.chunk_count} * scan.heads;
      float* own = parts + index * scan.heads + head;
      own[0] = dbias;
      own[each] = drate;
      own[2 * each] = dskip;
    });
  }
};

}  // namespace moiety::kernels
