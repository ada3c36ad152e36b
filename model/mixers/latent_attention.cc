#include "model/mixers/latent_attention.h"

#include <algorithm>

#include "model/mixers/attend.h"
#include "runtime/kernels/gather.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/adapter.h"
#include "runtime/ops/attention/sparse.h"
#include "runtime/ops/columns.h"

namespace moiety {
namespace {

// The published models have this in both inner norms, whatever their other norms have.
NormSpec inner_norm(int64_t width) { return {.width = width, .epsilon = 1e-6, .has_bias = false}; }

// Appends the pass's rows to those that generation keeps for `owner`, and returns them all.
Tensor cached(const Pass& pass, const void* owner, const Tensor& rows) {
  Tensor& cache = pass.cache->of_module[owner];
  if (!cache.defined()) cache = rows.like({pass.cache->rows(), rows.width()});
  ops::append_to_cache(cache, rows, 0, pass.spans);
  return cache;
}

// All rows that the pass's own queries may have as keys.
Var as_keys(Tape& tape, const Pass& pass, const void* owner, const Var& rows) {
  if (pass.cache != nullptr) return Var(cached(pass, owner, rows.value), false);
  return pass.context_group == nullptr
             ? rows
             : pass.context_group->all_rows(tape, rows, std::ssize(pass.batch->tokens));
}

// With only the rank's own queries, counted from its first.
std::vector<Span> own_spans(const Pass& pass) {
  const Range own = pass.own_rows();
  std::vector<Span> spans;
  for (const auto& [queries, keys] : pass.spans) {
    const Range part{larger(queries.begin, own.begin), smaller(queries.end, own.end)};
    if (part.size() > 0)
      spans.push_back({{part.begin - own.begin, part.end - own.begin},
                       {keys.begin, keys.end - (queries.end - part.end)}});
  }
  return spans;
}

Var identity_like(const Tensor& other, int64_t size) {
  std::vector<float> values(size * size);
  for (int64_t row = 0; row < size; ++row) values[row * (size + 1)] = 1;
  return Var(ops::converted(Tensor::from_host(other.device(), values).reshaped({size, size}),
                            other.dtype()),
             false);
}

}  // namespace

LatentAttention::LatentAttention(const LatentAttentionSpec& spec, const Scope& scope)
    : spec_(spec),
      query_(scope, spec.query_rank > 0 ? "query_up" : "query", spec.heads.query_width(),
             spec.query_rank > 0 ? spec.query_rank : spec.width),
      kv_down_(scope, "kv_down", cache_width(), spec.width, spec.latent_bias),
      kv_norm_(inner_norm(spec.kv_rank), "kv_latent_norm", scope),
      kv_up_(scope, "kv_up", spec.heads.keys * (unrotated() + spec.heads.value_size), spec.kv_rank),
      output_(scope, "output", spec.width, spec.heads.output_width(), spec.output_bias),
      rope_(scope.rope(spec.rope)) {
  if (spec.query_rank > 0) {
    query_down_.emplace(scope, "query_down", spec.query_rank, spec.width, spec.latent_bias);
    query_norm_.emplace(inner_norm(spec.query_rank), "query_latent_norm", scope);
  }
  if (spec.indexer)
    indexer_.emplace(*spec.indexer, spec.width, spec.query_rank, scope.within("indexer"));
  // All heads share the rotated key, so a head's rotated queries take its whole factor.
  const Heads& heads = spec.heads;
  query_.gives_logits(query_, {0, heads.keys, unrotated(), heads.size});
  query_.gives_logits(query_, {unrotated(), heads.keys, spec.rope.size(), heads.size}, 1);
  kv_up_.gives_logits(query_, {0, heads.keys, unrotated(), unrotated() + heads.value_size});
}

AsyncVar LatentAttention::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const Heads& heads = spec_.heads;
  const ops::Rope rope{pass.positions, rope_->table(pass.device(), pass.spans)};
  const Var source =
      query_down_ ? query_norm_->forward(tape, pass, query_down_->forward(tape, x)) : x;
  const Var q = ops::norm_and_rotate(tape, query_.forward(tape, source),
                                     {{heads.query_columns(), nullptr, unrotated()}}, rope);
  auto [latent, shared_key] = ops::split_columns(tape, kv_down_.forward(tape, x), spec_.kv_rank);
  latent = kv_norm_.forward(tape, pass, latent);
  shared_key = ops::norm_and_rotate(tape, shared_key, {{{0, 1, spec_.rope.size()}}}, rope);

  const bool sparse = is_sparse(pass);
  const bool will_be_sparse =
      spec_.top_k > 0 && pass.cache != nullptr && pass.cache->capacity > spec_.top_k;
  ops::IndexInputs index;
  if (indexer_ && (sparse || will_be_sparse))
    index.keys = as_keys(tape, pass, &*indexer_, indexer_->keys(tape, x, rope));
  if (sparse) {
    if (indexer_) index = indexer_->with_queries(tape, x, source, rope, index.keys);
    const Var latents = as_keys(tape, pass, this, ops::join_columns(tape, latent, shared_key));
    return output_.forward(tape, attend_sparsely(tape, pass, q, latents, index));
  }

  std::vector<Span> spans = pass.spans;
  if (pass.cache != nullptr) {
    const Tensor cache = cached(pass, this, ops::join_columns(tape, latent, shared_key).value);
    if (std::ranges::any_of(
            spans, [](const Span& span) { return span.keys.size() > span.queries.size(); }))
      return output_.forward(tape, attend_in_latent_space(q.value, cache, spans));
    for (Span& span : spans) span.keys = span.queries;  // prompts see only themselves
  }

  // [rows, heads, key and value]
  const Var kv =
      ops::insert_in_heads(tape, kv_up_.forward(tape, latent), shared_key, heads.keys, unrotated());
  const int64_t stride = heads.size + heads.value_size;
  const ops::Qkv views{{q, heads.query_columns()},
                       {kv, {0, heads.keys, heads.size, stride}},
                       {kv, {heads.size, heads.keys, heads.value_size, stride}}};
  return output_.forward(tape, attend(tape, pass, query_.weight, views, spans, options()));
}

// While the indexer would select every key, attention is dense, unless the loss needs its weights.
bool LatentAttention::is_sparse(const Pass& pass) const {
  if (spec_.top_k == 0) return false;
  return (indexer_ && pass.hooks->indexer_term().weight != 0) ||
         std::ranges::any_of(pass.spans,
                             [&](const Span& span) { return span.keys.size() > spec_.top_k; });
}

Var LatentAttention::attend_sparsely(Tape& tape, const Pass& pass, const Var& queries,
                                     const Var& latents, const ops::IndexInputs& index) const {
  const ops::Selection selection = tape.remember([&] {
    if (indexer_) *pass.selection = ops::select_keys(index, own_spans(pass), spec_.top_k);
    return *pass.selection;
  });
  const LossTerm term = pass.hooks->indexer_term();
  ops::SparseFindings findings{.largest = pass.hooks->largest_logits(query_.weight)};
  if (indexer_ && term.weight != 0)
    findings.weights = Tensor(pass.device(), DType::kF32, selection.keys.shape());
  // This is the weight with its adapters, however it is stored, and it passes their gradients on.
  const Var up = kv_up_.forward(tape, identity_like(queries.value, spec_.kv_rank));
  Var out = ops::sparse_attention(tape, {spec_.heads, queries, latents, up}, selection, spec_.scale,
                                  findings);
  if (findings.weights.defined()) ops::indexer_loss(tape, index, selection, findings.weights, term);
  return out;
}

// Expanding the whole cache for each new token would cost far more than attention does. So kv_up
// is applied to the queries and the results instead. All heads then have the cache's rows as their
// keys and values, and a token's heads go through attention as the queries of one head.
Var LatentAttention::attend_in_latent_space(const Tensor& queries, const Tensor& cache,
                                            const std::vector<Span>& spans) const {
  const Heads& heads = spec_.heads;
  const int64_t rows = queries.rows();
  const int64_t rank = spec_.kv_rank;
  Stream& stream = queries.device().compute();
  const Tensor expanded = ops::expanded_value(kv_up_.weight);
  const Matrix up = expanded.matrix();
  const int64_t head_rows = unrotated() + heads.value_size;
  const int64_t up_step = head_rows * rank;
  // Calls use(products, the low-rank values with a row for each token, b).
  const auto with_adapter = [&](const auto& use) {
    for (const Adapter& adapter : kv_up_.weight.adapters) {
      const ops::AdapterMap map(adapter, false);
      const Tensor low = queries.like({rows * heads.queries, map.a.outputs});
      use(ops::AdapterProducts{map, stream, low.rows(), low.matrix()},
          plain({low.raw(), heads.queries * low.width(), low.dtype()}, low.width()), map.b);
    }
  };

  const Tensor absorbed = queries.like({rows * heads.queries, cache_width()});
  const Matrix by_token{absorbed.raw(), heads.queries * cache_width(), absorbed.dtype()};
  stream.gemm({rows, rank, unrotated(), plain(queries.matrix(), heads.size), plain(up, up_step),
               plain(by_token, cache_width()), false, heads.queries});
  with_adapter([&](const ops::AdapterProducts& products, Operand low, const ops::LinearMap& b) {
    stream.gemm({rows, b.outputs, unrotated(), plain(queries.matrix(), heads.size),
                 transposed(b.weight, head_rows), low, false, heads.queries});
    products.scale();
    products.add_widened(products.map.a, absorbed.matrix());
  });
  const Matrix by_head{queries.raw(), heads.size, queries.dtype()};
  stream.launch({absorbed.rows(), spec_.rope.size(), absorbed.dtype()},
                kernels::GatherRows{by_head.from(0, unrotated()), absorbed.matrix().from(0, rank),
                                    nullptr, 1, spec_.rope.size()});

  std::vector<Span> of_tokens;
  for (const auto& [tokens, keys] : spans) {
    for (int64_t row = tokens.begin; row < tokens.end; ++row) {
      const int64_t end = keys.end - (tokens.end - 1 - row);
      of_tokens.push_back(
          {{row * heads.queries, (row + 1) * heads.queries},
           {spec_.window == 0 ? keys.begin : larger(keys.begin, end - spec_.window), end}});
    }
  }
  Tape no_grad(false);
  const ops::Qkv views{{Var(absorbed), {0, 1, cache_width()}},
                       {Var(cache), {0, 1, cache_width()}},
                       {Var(cache), {0, 1, rank}}};
  const Tensor mixed = ops::attention(no_grad, views, of_tokens,
                                      {.causal = false, .scale = spec_.scale, .may_fuse = false})
                           .value.reshaped({rows, heads.queries * rank});

  Var out(queries.like({rows, heads.output_width()}));
  stream.gemm({rows, heads.value_size, rank, plain(mixed.matrix(), rank),
               transposed(up.from(unrotated()), up_step),
               plain(out.value.matrix(), heads.value_size), false, heads.queries});
  with_adapter([&](const ops::AdapterProducts& products, Operand low, const ops::LinearMap& b) {
    products.reduce(products.map.a, plain({mixed.raw(), rank, mixed.dtype()}));
    stream.gemm({rows, heads.value_size, b.outputs, low,
                 plain(b.weight.from(0, unrotated()), head_rows),
                 plain(out.value.matrix(), heads.value_size), true, heads.queries});
  });
  return out;
}

Cost LatentAttention::cost(const Workload& work) const {
  const Heads& heads = spec_.heads;
  const double tokens = work.tokens();
  const double row = work.bytes(spec_.width);
  const double qkv = work.bytes(heads.width());
  const double out = work.bytes(heads.output_width());
  const double latents = work.bytes(spec_.query_rank + cache_width());
  // Queries and keys have a copy from before RoPE, or a gradient. Generation has each head's query
  // and result in latent space.
  const double passing = out + 3 * row + 2 * qkv + 4 * latents + kWord * real(spec_.rope.size()) +
                         (work.with_backward ? 0 : 2 * work.bytes(heads.queries * cache_width()));

  const bool is_sparse =
      spec_.top_k > 0 && (work.length > spec_.top_k || (spec_.indexer && spec_.indexer->learns));
  // Short documents, or prompts, are dense all the same.
  Workload dense = work;
  if (is_sparse && work.length > spec_.top_k) {
    dense.length = spec_.top_k;
    dense.sequences *= divide_up(work.length, spec_.top_k);
  }
  Cost cost = self_attention_cost(dense, {.part = "attention",
                                          .heads = heads,
                                          .queries = dense.length,
                                          .keys = dense.length,
                                          .options = options(),
                                          .layout = ops::QkvLayout::kLatent});
  if (is_sparse) {
    const Cost short_ones = std::exchange(cost, sparse_cost(work));
    cost.saved = std::max(cost.saved, short_ones.saved);
    cost.scratch = std::max(cost.scratch, short_ones.scratch);
  }
  for (const Linear* linear : {&query_, &kv_down_, &kv_up_, &output_})
    cost.flops += linear->flops(tokens);
  if (query_down_) cost.flops += query_down_->flops(tokens);
  cost.traffic += tokens * 6 * real(heads.width() + spec_.query_rank + cache_width());
  cost.saved += work.if_backward(tokens * (out + qkv + 2 * latents));
  cost.scratch += work.half_tokens() * passing;
  cost.saved_if_deferred = tokens * (qkv + latents + row);
  cost.tables = real(rope_->table_bytes(work.length));
  cost.cache = work.bytes(cache_width());
  if (!is_sparse || !indexer_) return cost;
  const Cost index = indexer_->cost(work, spec_.top_k);
  const double scratch = cost.scratch + index.scratch;
  cost.then(index).scratch = scratch;
  return cost;
}

Cost LatentAttention::sparse_cost(const Workload& work) const {
  const Heads& heads = spec_.heads;
  const int64_t width = ops::selection_width(spec_.top_k, work.length);
  const double keys = work.tokens() * real(width) * (1 - real(width) / real(work.length) / 2);
  const double all_rows = work.unshared().half_tokens() * real(cache_width());
  const double up = real(element_count(kv_up_.weight.shape) + spec_.kv_rank * spec_.kv_rank);
  const double selection = kWord * real(width + 1);
  const double flops = 2 * keys * real(heads.queries * (cache_width() + spec_.kv_rank));
  Cost cost{.flops = flops,
            .repeated_flops = flops,
            .traffic = keys * real(8 * cache_width() + 20 * heads.queries)};
  cost.saved_if_recomputed = indexer_ ? work.tokens() * selection : 0;
  cost.saved = work.if_backward(cost.saved_if_recomputed +
                                real(work.halves()) * work.bytes(1) * (all_rows + up));
  cost.scratch =
      real(ops::sparse_attention_bytes(heads, cache_width(), width, work.precision, work.tiling)) +
      3 * kWord * (all_rows + up) + 2 * work.tokens() * selection + work.other_half_in_flight();
  return cost;
}

}  // namespace moiety
