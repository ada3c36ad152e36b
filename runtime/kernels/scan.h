// The chunked scan of Gated DeltaNet and Mamba-2. For each head and token, with a state S:
//
//   S ← α S;  w = β (v − Sᵀk), or β v without the delta rule;  S ← S + k wᵀ;  o = Sᵀq
//
// In a chunk that starts from S, let g be the running sum of log α, and D[i, j] = exp(g[i] − g[j])
// for j ≤ i. With T the inverse of 1 + (β ∘ D ∘ K Kᵀ below the diagonal):
//
//   W = T β (V − eᵍ K S);  O = eᵍ Q S + (D ∘ Q Kᵀ) W;  S' = exp(g[last]) S + Kᵀ exp(g[last] − g) W
//
// Only W and S' go chunk after chunk. Everything is fp32 but the output.
#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

inline constexpr int kScanRows = 64;

// No chunk spans two documents.
struct ScanChunk {
  int32_t first, rows;
  int32_t state, next_state;  // the slots of those before and after it, or kNone
};

struct ScanDocument {
  int32_t first_chunk, chunks;
  int32_t cached;  // where generation keeps its state, or kNone
};

// One head's part of one chunk.
struct ScanPart : ScanChunk {
  Matrix q, k, v, inverse, writes;
  const float *logs, *betas;  // g and β
  int64_t first_of_head;      // in arrays with a value for each head and row

  // A row of D.
  MOIETY_SHARED auto decays(auto at, int64_t row) const {
    return where_less(static_cast<float>(row), at.columns(), 0.0F, exp(logs[row] - at.load(logs)));
  }
  MOIETY_SHARED float from_start(int64_t row) const { return expf(logs[row]); }
  MOIETY_SHARED float to_end(int64_t row) const { return expf(logs[rows - 1] - logs[row]); }
};

struct Scan {
  const ScanChunk* chunks;
  const ScanDocument* documents;
  int32_t chunk_count, document_count, rows;
  int32_t key_heads, heads, key_size, value_size;
  int32_t slice;  // of a head's values that one team takes from chunk to chunk
  int32_t teams;
  bool delta_rule;
  float* mixed;         // [rows, all q, all k and all v]
  float *logs, *betas;  // [heads, rows]
  float* inverses;      // [heads, rows, kScanRows]
  float* writes;        // [heads, rows, value_size]
  float* states;        // [slots, heads, key_size, value_size]
  float* scratch;       // [teams, scratch_size]

  static constexpr int kSquares = 6;
  static constexpr int kBlocks = 2;

  MOIETY_SHARED int64_t mixed_width() const {
    return 2 * key_heads * key_size + heads * value_size;
  }
  MOIETY_SHARED int64_t block_width() const { return round_up(larger(key_size, value_size), 16); }
  MOIETY_SHARED int64_t scratch_size() const {
    return kScanRows * (int64_t{kSquares} * kScanRows + kBlocks * block_width());
  }
  MOIETY_SHARED int32_t group() const { return heads / key_heads; }
  MOIETY_SHARED int32_t slices() const { return (value_size + slice - 1) / slice; }

  // A team's scratch matrices, of kScanRows rows.
  MOIETY_SHARED Matrix square(int64_t team, int64_t index) const {
    return {scratch + team * scratch_size() + index * kScanRows * kScanRows, kScanRows};
  }
  MOIETY_SHARED Matrix block(int64_t team, int64_t index) const {
    return {square(team, kSquares).fp32_row(0) + index * kScanRows * block_width(), block_width()};
  }

  MOIETY_SHARED Matrix state_in(float* all, int64_t slot, int64_t head) const {
    return {all + (larger(slot, 0) * heads + head) * key_size * value_size, value_size};
  }

  // `rows_of` is `mixed` or its gradient.
  MOIETY_SHARED ScanPart part(int32_t chunk, int32_t head, float* rows_of) const {
    const ScanChunk own = chunks[chunk];
    const Matrix all = Matrix{rows_of, mixed_width()}.from(own.first);
    const int64_t key_head = head / group();
    const int64_t first = int64_t{head} * rows + own.first;
    return {own,
            all.from(0, key_head * key_size),
            all.from(0, (key_heads + key_head) * key_size),
            all.from(0, int64_t{2} * key_heads * key_size + int64_t{head} * value_size),
            Matrix{inverses, kScanRows}.from(first),
            Matrix{writes, value_size}.from(first),
            logs + first,
            betas + first,
            first};
  }
  MOIETY_SHARED ScanPart part(int32_t chunk, int32_t head) const {
    return part(chunk, head, mixed);
  }

  // Calls body(chunk, its first head) for the team's chunks and key heads.
  MOIETY_SHARED void each_key_head(int64_t team, const auto& body) const {
    for (auto item = static_cast<int32_t>(team); item < chunk_count * key_heads; item += teams)
      body(item / key_heads, item % key_heads * group());
  }

  // Calls body(document, head, columns of the values).
  MOIETY_SHARED void each_slice(const auto& team, int64_t index, const auto& body) const {
    for (auto item = static_cast<int32_t>(index); item < document_count * heads * slices();
         item += teams) {
      const int32_t first = item % slices() * slice;
      body(documents[item / slices() / heads], item / slices() % heads,
           Range{first, smaller(first + slice, value_size)});
      team.sync();  // the next slice may share out the scratch space differently
    }
  }
};

// Of fp32 matrices. `first ? a : b` chooses an address, which puts both in a GPU's local memory.
MOIETY_SHARED Matrix either(bool first, const Matrix& a, const Matrix& b) {
  return {first ? +a.data : +b.data, first ? +a.stride : +b.stride};
}

// value_of_row(row) gives a function of `at`, whose packs fill that row.
MOIETY_SHARED void fill_rows(const auto& team, const Matrix& to, int64_t rows, int64_t width,
                             const auto& value_of_row) {
  team.split(rows, width, [&](const auto& part, int64_t row) {
    const auto value = value_of_row(row);
    part.each(width, [&](auto at) { at.store(to.fp32_row(row), value(at)); });
  });
}

// to = from, with each row times factor(row).
MOIETY_SHARED void scale_rows(const auto& team, const Matrix& to, const Matrix& from, int64_t rows,
                              int64_t width, const auto& factor) {
  fill_rows(team, to, rows, width, [&](int64_t row) {
    return [own = from.fp32_row(row), by = factor(row)](auto at) { return at.load(own) * by; };
  });
}

// Finds T.
struct InvertChunks {
  Scan scan;

  static constexpr int kBlock = 16;

  // A column of the block on the diagonal, by forward substitution, and the zeros above it.
  static MOIETY_SHARED void solve_column(const ScanPart& own, const Matrix& negated, int column) {
    const int first = column / kBlock * kBlock;
    for (int row = 0; row < first; ++row) own.inverse.fp32_row(row)[column] = 0;
    float solved[kBlock];
    MOIETY_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      solved[i] = first + i == column ? 1 : 0;
      if (first + i >= own.rows) continue;
      MOIETY_UNROLL
      for (int j = 0; j < i; ++j) solved[i] += negated.fp32_row(first + i)[first + j] * solved[j];
    }
    MOIETY_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      if (first + i < own.rows) own.inverse.fp32_row(first + i)[column] = solved[i];
    }
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const Matrix products = scan.square(index, 0);
    const Matrix negated = scan.square(index, 1);
    const Matrix partial = scan.square(index, 2);
    scan.each_key_head(index, [&](int32_t chunk, int32_t first_head) {
      const ScanPart keys = scan.part(chunk, first_head);
      const int64_t rows = keys.rows;
      team.multiply(
          {rows, rows, scan.key_size, plain(keys.k), transposed(keys.k), plain(products)});
      for (int32_t head = first_head; head < first_head + scan.group(); ++head) {
        const ScanPart own = scan.part(chunk, head);
        fill_rows(team, negated, rows, rows, [&](int64_t row) {
          return [&, row](auto at) {
            return at.load(products.fp32_row(row)) * own.decays(at, row) * -own.betas[row];
          };
        });
        team.sync();
        team.each_index(
            rows, [&](int64_t column) { solve_column(own, negated, static_cast<int>(column)); });
        team.sync();
        for (int64_t first = kBlock; first < rows; first += kBlock) {
          const int64_t height = smaller(kBlock, rows - first);
          team.multiply({height, first, first, plain(negated.from(first)), plain(own.inverse),
                         plain(partial)});
          team.multiply({height, first, height, plain(own.inverse.from(first, first)),
                         plain(partial), plain(own.inverse.from(first))});
        }
      }
    });
  }
};

// Finds W, and the state before each chunk.
struct CarryStates {
  Scan scan;
  float* cache;  // [sequences, heads, key_size, value_size]; null in training

  MOIETY_SHARED void find_writes(const auto& team, const ScanPart& own, const Matrix& state,
                                 Range columns, const Matrix& spare) const {
    const int64_t width = columns.size();
    const Matrix values = own.v.from(0, columns.begin);
    const Matrix writes = own.writes.from(0, columns.begin);
    if (scan.delta_rule && own.state != kNone) {
      team.multiply({own.rows, width, scan.key_size, plain(own.k), plain(state), plain(spare)});
      fill_rows(team, spare, own.rows, width, [&](int64_t row) {
        return [&, row, decay = own.from_start(row)](auto at) {
          return (at.load(values.fp32_row(row)) - at.load(spare.fp32_row(row)) * decay) *
                 own.betas[row];
        };
      });
    } else {
      scale_rows(team, either(scan.delta_rule, spare, writes), values, own.rows, width,
                 [&](int64_t row) { return own.betas[row]; });
    }
    if (scan.delta_rule)
      team.multiply({own.rows, width, own.rows, plain(own.inverse), plain(spare), plain(writes)});
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const Matrix spare = scan.block(index, 0);
    scan.each_slice(team, index, [&](const ScanDocument& document, int32_t head, Range columns) {
      const int64_t width = columns.size();
      const auto state_in = [&](float* all, int32_t slot) {
        return scan.state_in(all, slot, head).from(0, columns.begin);
      };
      for (int32_t place = 0; place < document.chunks; ++place) {
        const ScanPart own = scan.part(document.first_chunk + place, head);
        const Matrix state = state_in(scan.states, own.state);
        const Matrix cached = state_in(cache, document.cached);
        if (place == 0 && own.state != kNone)
          scale_rows(team, state, cached, scan.key_size, width, [](int64_t) { return 1.0F; });
        find_writes(team, own, state, columns, spare);
        if (own.next_state == kNone && document.cached == kNone) continue;
        const Matrix next =
            own.next_state == kNone ? cached : state_in(scan.states, own.next_state);
        scale_rows(team, spare, own.writes.from(0, columns.begin), own.rows, width,
                   [&](int64_t row) { return own.to_end(row); });
        if (own.state != kNone) {
          const float decay = own.from_start(own.rows - 1);
          scale_rows(team, next, state, scan.key_size, width, [&](int64_t) { return decay; });
        }
        team.multiply({scan.key_size, width, own.rows, transposed(own.k), plain(spare), plain(next),
                       own.state != kNone});
      }
    });
  }
};

// Calls body(part, head, D ∘ Q Kᵀ) for each of the team's chunks and heads.
MOIETY_SHARED void each_scored_part(const auto& team, const Scan& scan, int64_t index,
                                    const auto& body) {
  const Matrix products = scan.square(index, 0);
  const Matrix scores = scan.square(index, 1);
  scan.each_key_head(index, [&](int32_t chunk, int32_t first_head) {
    const ScanPart keys = scan.part(chunk, first_head);
    team.multiply(
        {keys.rows, keys.rows, scan.key_size, plain(keys.q), transposed(keys.k), plain(products)});
    for (int32_t head = first_head; head < first_head + scan.group(); ++head) {
      const ScanPart own = scan.part(chunk, head);
      fill_rows(team, scores, own.rows, own.rows, [&](int64_t row) {
        return [&, row](auto at) { return at.load(products.fp32_row(row)) * own.decays(at, row); };
      });
      body(own, head, scores);
    }
  });
}

// Finds O, and adds Mamba's share of the values.
struct ScanOutputs {
  Scan scan;
  Matrix out;
  const float* skips;  // for each head; may be null

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t width = scan.value_size;
    const Matrix within = scan.block(index, 0);
    const Matrix carried = scan.block(index, 1);
    each_scored_part(
        team, scan, index, [&](const ScanPart& own, int32_t head, const Matrix& scores) {
          if (own.state != kNone) {
            team.multiply({own.rows, width, scan.key_size, plain(own.q),
                           plain(scan.state_in(scan.states, own.state, head)), plain(carried)});
          }
          team.multiply(
              {own.rows, width, own.rows, plain(scores), plain(own.writes), plain(within)});
          const float skip = skips == nullptr ? 0 : skips[head];
          team.split(own.rows, width, [&](const auto& part, int64_t row) {
            const float decay = own.state == kNone ? 0 : own.from_start(row);
            const float* earlier = (own.state == kNone ? within : carried).fp32_row(row);
            part.each(width, [&](auto at) {
              at.store(team.row(out, own.first + row) + head * width,
                       at.load(within.fp32_row(row)) + at.load(earlier) * decay +
                           at.load(own.v.fp32_row(row)) * skip);
            });
          });
        });
  }
};

}  // namespace moiety::kernels
