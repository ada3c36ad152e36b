#include "model/mixers/indexer.h"

#include "runtime/ops/elementwise.h"
#include "runtime/ops/norm.h"

namespace moiety {
namespace {

Var project(Tape& tape, const Var& x, const Linear& linear) {
  return ops::fp32_linear(tape, Var(x.value, false), linear.weight);
}

}  // namespace

Indexer::Indexer(const IndexerSpec& spec, int64_t width, int64_t query_rank, const Scope& scope)
    : spec_(spec),
      query_(scope, "query", spec.heads * spec.head_size, query_rank),
      key_(scope, "key", spec.head_size, width),
      key_norm_(scope.ones("key_norm", spec.head_size)),
      key_norm_bias_(scope.zeros("key_norm_bias", spec.head_size)),
      head_weights_(scope, "head_weights", spec.heads, width) {
  for (Parameter* parameter :
       {&query_.weight, &key_.weight, &key_norm_, &key_norm_bias_, &head_weights_.weight}) {
    parameter->trained =
        spec.learns;  // without its loss it gets no gradient, and must not decay either
    parameter->always_fp32 = true;
    parameter->hidden = false;
  }
}

Var Indexer::rotated(Tape& tape, const Var& heads, const ops::Rope& rope, DType precision) const {
  const HeadColumns columns{0, heads.value.width() / spec_.head_size, spec_.head_size};
  Var x = ops::cast(tape, heads, precision);
  if (rope.table.width() > spec_.head_size) return x;
  // Queries and keys get the same order, which their products do not see.
  if (spec_.paired) x = ops::unpair(tape, x, spec_.head_size, rope.table.width());
  return ops::norm_and_rotate(tape, x, {{columns}}, rope);
}

Var Indexer::keys(Tape& tape, const Var& x, const ops::Rope& rope) const {
  ops::Residual projected{project(tape, x, key_)};
  return rotated(tape, ops::add_and_norm(tape, projected, key_norm_, 1e-6F, &key_norm_bias_), rope,
                 x.value.dtype());
}

ops::IndexInputs Indexer::with_queries(Tape& tape, const Var& x, const Var& query_latent,
                                       const ops::Rope& rope, const Var& keys) const {
  return {rotated(tape, project(tape, query_latent, query_), rope, x.value.dtype()),
          ops::scale(tape, project(tape, x, head_weights_),
                     1 / std::sqrt(real(spec_.heads * spec_.head_size))),
          keys};
}

Cost Indexer::cost(const Workload& work, int64_t top_k) const {
  const double tokens = work.tokens();
  const double length = real(work.length);
  const double queries = real(query_.weight.shape[0]);
  const double size = real(spec_.head_size);
  const double selected = real(ops::selection_width(top_k, work.length));
  const bool learns = spec_.learns && work.with_backward;
  // Of the inputs: fp32 copies, or the weights as three terms.
  const double inputs = kWord * real(query_.weight.shape[1] + 2 * key_.weight.shape[1]);
  const double terms =
      2 * kWord * real(query_.weight.size() + key_.weight.size() + head_weights_.weight.size());
  const double projections =
      query_.flops(tokens) + key_.flops(tokens) + head_weights_.flops(tokens);
  const double scores = tokens * queries * (length - selected * selected / length);
  const double all_keys = work.unshared().half_tokens() * size * 3 * kWord;

  Cost cost{.flops = projections + scores + (learns ? 2 * tokens * queries * selected : 0),
            .repeated_flops = -2 * scores - (learns ? 1 : 2) * projections,
            .traffic = 2 * scores / size};
  cost.scratch = work.half_tokens() * (inputs + 5 * kWord * (queries + size + real(spec_.heads))) +
                 terms + all_keys +
                 real(ops::select_keys_bytes(spec_.heads, work.length, work.tiling));
  cost.cache = work.bytes(spec_.head_size);
  if (!learns) return cost;
  cost.saved = tokens * (inputs + 3 * work.bytes(query_.weight.shape[0]) +
                         4 * kWord * (size + real(spec_.heads))) +
               real(work.halves()) * (terms + all_keys);
  cost.scratch += work.half_tokens() * kWord * selected + terms +
                  2 * real(ops::SelectedKeys::bytes(std::llround(selected), spec_.head_size,
                                                    spec_.heads, work.precision, work.tiling));
  return cost;
}

}  // namespace moiety
