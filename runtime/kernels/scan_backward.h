// The gradients of scan.h, with R = β (V − eᵍ K S), so that W = T R.
#pragma once

#include "runtime/kernels/scan.h"

namespace moiety::kernels {

struct ScanGradients {
  Matrix dout;     // fp32
  float* dwrites;  // like `writes`: first the gradient of W, and then that of R
  float* dstates;  // like `states`

  MOIETY_SHARED Matrix dout_of(const Scan& scan, const ScanPart& own, int64_t head) const {
    return dout.from(own.first, head * scan.value_size);
  }
  MOIETY_SHARED Matrix dwrites_of(const Scan& scan, const ScanPart& own) const {
    return Matrix{dwrites, scan.value_size}.from(own.first_of_head);
  }
};

// The part of W's gradient that comes from its own chunk's outputs.
struct ScanOutputsBackward {
  Scan scan;
  ScanGradients gradients;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    each_scored_part(team, scan, index,
                     [&](const ScanPart& own, int32_t head, const Matrix& scores) {
                       team.multiply({own.rows, scan.value_size, own.rows, transposed(scores),
                                      plain(gradients.dout_of(scan, own, head)),
                                      plain(gradients.dwrites_of(scan, own))});
                     });
  }
};

// From the last chunk to the first: the gradients of R and of the states.
struct CarryStatesBackward {
  Scan scan;
  ScanGradients gradients;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const Matrix spare = scan.block(index, 0);
    scan.each_slice(team, index, [&](const ScanDocument& document, int32_t head, Range columns) {
      const int64_t width = columns.size();
      for (int32_t place = document.chunks - 1; place >= 0; --place) {
        const ScanPart own = scan.part(document.first_chunk + place, head);
        const int64_t rows = own.rows;
        const Matrix dwrites = gradients.dwrites_of(scan, own).from(0, columns.begin);
        const Matrix dstate =
            scan.state_in(gradients.dstates, own.state, head).from(0, columns.begin);
        const Matrix dnext =
            scan.state_in(gradients.dstates, own.next_state, head).from(0, columns.begin);
        const bool has_next = own.next_state != kNone;
        if (has_next)
          team.multiply({rows, width, scan.key_size, plain(own.k), plain(dnext), plain(spare)});
        fill_rows(team, either(scan.delta_rule, spare, dwrites), rows, width, [&](int64_t row) {
          const float* later = either(has_next, spare, dwrites).fp32_row(row);
          return [&, row, later, decay = has_next ? own.to_end(row) : 0](auto at) {
            return at.load(dwrites.fp32_row(row)) + at.load(later) * decay;
          };
        });
        if (scan.delta_rule)
          team.multiply({rows, width, rows, transposed(own.inverse), plain(spare), plain(dwrites)});
        if (own.state == kNone) continue;
        if (has_next) {
          const float decay = own.from_start(rows - 1);
          scale_rows(team, dstate, dnext, scan.key_size, width, [&](int64_t) { return decay; });
        }
        // Through the outputs, and then through R.
        for (int term = 0; term < (scan.delta_rule ? 2 : 1); ++term) {
          scale_rows(
              team, spare,
              either(term == 0, gradients.dout_of(scan, own, head).from(0, columns.begin), dwrites),
              rows, width,
              [&](int64_t row) { return own.from_start(row) * (term == 0 ? 1 : -own.betas[row]); });
          team.multiply({scan.key_size, width, rows, transposed(either(term == 0, own.q, own.k)),
                         plain(spare), plain(dstate), has_next || term > 0});
        }
      }
    });
  }
};

// The gradients of each chunk's q, k, v, g and β.
struct ScanInputsBackward {
  Scan scan;
  ScanGradients gradients;
  float* dmixed;
  float *dlogs, *dbetas, *dskips;  // [heads, rows]
  const float* skips;

  // A key head's Q Kᵀ and K Kᵀ, and the sums of their gradients over its heads.
  struct Products {
    Matrix of_queries, of_keys, dof_queries, dof_keys;
  };

  static MOIETY_SHARED void clear(const auto& team, const Matrix& all, int64_t rows,
                                  int64_t width) {
    fill_rows(team, all, rows, width, [](int64_t) { return [](auto at) { return at.fill(0); }; });
  }

  // Starts the gradients of g and β.
  MOIETY_SHARED void through_scores(const auto& team, int64_t index, const ScanPart& own,
                                    int32_t head, const Products& products,
                                    const Matrix& dvalues) const {
    const int64_t rows = own.rows;
    const int64_t width = scan.value_size;
    const Matrix dout = gradients.dout_of(scan, own, head);
    const Matrix dsources = gradients.dwrites_of(scan, own);
    const Matrix dscores = scan.square(index, 4);  // and then the gradient of log D
    const Matrix dlower = scan.square(index, 5);   // negated
    for (int term = 0; term < (scan.delta_rule ? 2 : 1); ++term) {
      team.multiply({rows, rows, width, plain(either(term == 0, dout, dsources)),
                     transposed(own.writes), plain(either(term == 0, dscores, dlower))});
    }
    const float skip = skips == nullptr ? 0 : skips[head];
    team.each_row(rows, [&](const auto& part, int64_t row) {
      const float beta = own.betas[row];
      const auto below = [&](auto at, const auto& pack) {
        return where_less(at.columns(), static_cast<float>(row), pack, 0.0F);
      };
      float dlog = part.sum(rows, [&](auto at) {
        const auto decayed = at.load(dscores.fp32_row(row)) * own.decays(at, row);
        at.store(products.dof_queries.fp32_row(row),
                 at.load(products.dof_queries.fp32_row(row)) + decayed);
        const auto share = below(at, decayed * at.load(products.of_queries.fp32_row(row)));
        at.store(dscores.fp32_row(row), share);
        return share;
      });
      float dbeta = 0;
      if (scan.delta_rule) {
        dbeta = part.sum(rows, [&](auto at) {
          const auto decayed =
              below(at, 0.0F - at.load(dlower.fp32_row(row)) * own.decays(at, row));
          at.store(products.dof_keys.fp32_row(row),
                   at.load(products.dof_keys.fp32_row(row)) + decayed * beta);
          const auto share = decayed * at.load(products.of_keys.fp32_row(row));
          at.store(dscores.fp32_row(row), at.load(dscores.fp32_row(row)) + share * beta);
          return share;
        });
        dlog += beta * dbeta;
      }
      dbeta += part.sum(width, [&](auto at) {
        const auto dsource = at.load(dsources.fp32_row(row));
        at.store(dvalues.fp32_row(row), dsource * beta + at.load(dout.fp32_row(row)) * skip);
        return dsource * at.load(own.v.fp32_row(row));
      });
      part.set(dlogs + own.first_of_head + row, dlog);
      part.set(dbetas + own.first_of_head + row, dbeta);
      if (skips != nullptr)
        part.set(dskips + own.first_of_head + row,
                 dot(part, width, dout.fp32_row(row), own.v.fp32_row(row)));
    });
    team.sync();
    team.each_index(rows, [&](int64_t column) {
      float sum = 0;
      for (int64_t row = column + 1; row < rows; ++row) sum += dscores.fp32_row(row)[column];
      dlogs[own.first_of_head + column] -= sum;
    });
    team.sync();
  }

  // Q S in the outputs, K S in R, and Kᵀ W in the next state.
  MOIETY_SHARED void through_states(const auto& team, int64_t index, const ScanPart& own,
                                    int32_t head, const ScanPart& downstream) const {
    const Matrix found = scan.block(index, 0);
    float* at_end = scan.square(index, 4).fp32_row(0);  // each row's share of g[last]'s gradient
    const Matrix state = scan.state_in(scan.states, own.state, head);
    const Matrix dnext = scan.state_in(gradients.dstates, own.next_state, head);
    for (int term = 0; term < 3; ++term) {
      if ((term == 2 ? own.next_state : own.state) == kNone || (term == 1 && !scan.delta_rule))
        continue;
      const Matrix left = term == 0   ? gradients.dout_of(scan, own, head)
                          : term == 1 ? gradients.dwrites_of(scan, own)
                                      : own.writes;
      team.multiply({own.rows, scan.key_size, scan.value_size, plain(left),
                     transposed(either(term == 2, dnext, state)), plain(found)});
      team.each_row(own.rows, [&](const auto& part, int64_t row) {
        const float decay = term == 2 ? own.to_end(row) : own.from_start(row);
        const float factor = term == 1 ? -own.betas[row] : 1;
        const float* input = either(term == 0, own.q, own.k).fp32_row(row);
        float* dinput = either(term == 0, downstream.q, downstream.k).fp32_row(row);
        const float sum = decay * part.sum(scan.key_size, [&](auto at) {
          const auto gradient = at.load(found.fp32_row(row));
          at.store(dinput, at.load(dinput) + gradient * (decay * factor));
          return gradient * at.load(input);
        });
        part.each_index(1, [&](int64_t) {
          dlogs[own.first_of_head + row] += term == 2 ? -sum : factor * sum;
          if (term == 1) dbetas[own.first_of_head + row] -= sum;
          if (term == 2) at_end[row] = sum;
        });
      });
    }
    if (own.next_state == kNone) return;
    team.sync();
    float sum = team.sum(own.rows, [&](auto at) { return at.load(at_end); });
    if (own.state != kNone) {
      sum += own.from_start(own.rows - 1) * dot(team, int64_t{scan.key_size} * scan.value_size,
                                                dnext.fp32_row(0), state.fp32_row(0));
    }
    team.each_index(1, [&](int64_t) { dlogs[own.first_of_head + own.rows - 1] += sum; });
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const Products products{scan.square(index, 0), scan.square(index, 1), scan.square(index, 2),
                            scan.square(index, 3)};
    scan.each_key_head(index, [&](int32_t chunk, int32_t first_head) {
      const ScanPart keys = scan.part(chunk, first_head);
      const ScanPart dkeys = scan.part(chunk, first_head, dmixed);
      const int64_t rows = keys.rows;
      const int terms = scan.delta_rule ? 2 : 1;
      clear(team, dkeys.q, rows, scan.key_size);
      clear(team, dkeys.k, rows, scan.key_size);
      for (int term = 0; term < terms; ++term) {
        clear(team, either(term == 0, products.dof_queries, products.dof_keys), rows, rows);
        team.multiply({rows, rows, scan.key_size, plain(either(term == 0, keys.q, keys.k)),
                       transposed(keys.k),
                       plain(either(term == 0, products.of_queries, products.of_keys))});
      }
      for (int32_t head = first_head; head < first_head + scan.group(); ++head) {
        const ScanPart own = scan.part(chunk, head);
        through_scores(team, index, own, head, products, scan.part(chunk, head, dmixed).v);
        through_states(team, index, own, head, dkeys);
      }
      for (int term = 0; term < terms; ++term) {
        const Matrix gradient = either(term == 0, products.dof_queries, products.dof_keys);
        team.multiply({rows, scan.key_size, rows, plain(gradient), plain(keys.k),
                       plain(either(term == 0, dkeys.q, dkeys.k)), true});
        team.multiply({rows, scan.key_size, rows, transposed(gradient),
                       plain(either(term == 0, keys.q, keys.k)), plain(dkeys.k), true});
      }
    });
  }
};

}  // namespace moiety::kernels
