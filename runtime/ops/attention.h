#pragma once

#include <vector>

#include "runtime/autograd/tape.h"
#include "runtime/base/attention_shape.h"

namespace moiety::ops {

// A learned term in each score, by head, kind of query and kind of key.
struct ScoreBias {
  const Parameter* table = nullptr;  // fp32, query heads · kinds · kinds
  int64_t kinds = 0;
  Tensor query_kinds = {}, key_kinds = {};  // fp32, one whole number for each row
};

struct AttentionRule {
  int64_t window = 0;  // how many keys a causal query sees; 0 for all
  // If so, a span's last query stands at its last key, and no query sees a key after its own.
  bool causal = true;
  float temperature = 1;  // divides the products of queries and keys
  ScoreBias bias = {};
};

// Attention within each span. Their keys are their queries, and they cover all rows. Returns
// [rows, query width].
Var attention(Tape& tape, const Var& qkv, const Heads& heads, const std::vector<Span>& spans,
              const AttentionRule& rule = {});

// Each span's queries see all its keys, of which there is at least one. A row of `kv` holds keys
// and then values. A span may start at the same key as the one before it and end later; otherwise
// they share none. A query that is in no span gets zeros.
Var cross_attention(Tape& tape, const Var& q, const Var& kv, const Heads& heads,
                    const std::vector<Span>& spans, float temperature);

// For generation. Writes each span's new keys and values to the end of its rows of `cache`
// ([rows, 2 · key width]), and attends to those rows.
Tensor cached_attention(const Tensor& qkv, const Tensor& cache, const Heads& heads,
                        const std::vector<Span>& spans, const AttentionRule& rule);

}  // namespace moiety::ops
