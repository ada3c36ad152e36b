// Attention from GEMMs and a softmax, on one block of queries at a time. A block meets only the
// keys that it can see, and backward rebuilds its weights, so memory is linear in the length.
#include "runtime/ops/attention.h"

#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/gather.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/attention_blocks.h"
#include "runtime/ops/fused_attention.h"
#include "runtime/ops/learning.h"

namespace moiety::ops {
namespace {

using blocked::Block;
using blocked::Problem;

void check_heads(const Tensor& qkv, const Heads& heads) {
  require(qkv.width() == heads.width() && heads.queries % heads.keys == 0,
          "attention: the heads do not fit the input");
}

// GEMMs give fp32 scores and take weights in the storage type. In fp32 one buffer is both.
struct SquareScratch {
  Scratch wide;
  Scratch stored;

  SquareScratch(Device& device, const Problem& problem)
      : wide(problem.square_scratch(device, DType::kF32)),
        stored(problem.q.dtype == DType::kF32 ? wide
                                              : problem.square_scratch(device, problem.q.dtype)) {}
};

void attend(const Problem& problem, const Tensor& out) {
  const SquareScratch scratch(out.device(), problem);
  out.device().run_tasks(
      "attention", problem.costs(),
      [problem, result = out.matrix(), scores = scratch.wide.view(),
       stored = scratch.stored.view()](Executor& executor, int64_t task, int worker) {
        problem.each_block(task, [&](const Block& block) {
          const Operand weights = Problem::square(stored.of(worker), block);
          executor.launch(problem.grid(block),
                          kernels::MaskedSoftmax{problem.score(executor, block, scores.of(worker)),
                                                 weights.matrix});
          executor.gemm(problem.to_queries(block, weights, problem.values(block),
                                           problem.queries_in(result, block)));
        });
      });
}

struct BackwardTask {
  Problem problem;
  Matrix dout, dq, dkv;
  Matrix dbias_parts;  // may be absent
  Scratch::View scores, weights, dweights, dscores;
  Scratch::View sums;  // fp32 [keys, 2 · batch · size]: the gradients of keys, then of values

  void operator()(Executor& executor, int64_t task, int worker) const {
    const Heads& heads = problem.heads;
    const Range keys = problem.keys_of(task);
    const int64_t width = problem.batch * heads.size;
    executor.fill_bytes(sums.of(worker).data, 0, keys.size() * 2 * width * size_of(DType::kF32));
    problem.each_block(task, [&](const Block& block) {
      run_block(executor, block, worker, sums.of(worker).from(block.keys.begin - keys.begin));
    });
    for (const int64_t side : {0, 1}) {
      const int64_t column = side * heads.key_width() + problem.key_head_of(task) * heads.size;
      executor.launch(
          {keys.size(), width, dkv.dtype},
          kernels::CastFromFloat{sums.of(worker).from(0, side * width),
                                 dkv.from(keys.begin, column), width, keys.size() * width});
    }
  }

  void run_block(Executor& executor, const Block& block, int worker, Matrix dkeys) const {
    const auto square = [&](const Scratch::View& scratch, bool turned = false) {
      return Problem::square(scratch.of(worker), block, turned);
    };
    const int64_t size = problem.heads.size;
    const Operand dy = problem.queries_in(dout, block);
    const kernels::ScoreBlock scored = problem.score(executor, block, scores.of(worker));
    executor.gemm(problem.to_square(block, dy, problem.values(block, true), square(dweights)));
    executor.launch(problem.grid(block),
                    kernels::MaskedSoftmaxBackward{scored, square(dweights).matrix,
                                                   square(weights).matrix, square(dscores).matrix});
    if (dbias_parts.present()) {
      executor.launch(problem.grid(block),
                      kernels::ScoreBiasBackward{
                          scored, problem.kinds_in(block), square(dscores).matrix,
                          dbias_parts.from(block.queries.begin, problem.first_bias(block))});
    }
    executor.gemm(problem.add_to_keys(block, square(weights, true), dy,
                                      plain(dkeys.from(0, problem.batch * size), size)));
    executor.gemm(problem.add_to_keys(block, square(dscores, true),
                                      problem.queries_in(problem.q, block), plain(dkeys, size)));
    executor.gemm(problem.to_queries(block, square(dscores), problem.keys(block),
                                     problem.queries_in(dq, block)));
  }
};

void attend_backward(const Problem& problem, const Parameter* bias, const Tensor& dout, Matrix dq,
                     Matrix dkv) {
  Device& device = dout.device();
  const SquareScratch forward(device, problem);
  const SquareScratch backward(device, problem);
  const Scratch sums(device, DType::kF32, problem.longest, 2 * problem.batch * problem.heads.size);
  const Tensor dbias_parts = requires_grad(bias)
                                 ? Tensor::zeros(device, DType::kF32, {dout.rows(), bias->size()})
                                 : Tensor();
  device.run_tasks("attention backward", problem.costs(),
                   BackwardTask{problem, dout.matrix(), dq, dkv, dbias_parts.matrix(),
                                forward.wide.view(), forward.stored.view(), backward.wide.view(),
                                backward.stored.view(), sums.view()});
  if (requires_grad(bias)) add_column_sums(bias->grad, dbias_parts);
}

Tensor lse_for(const Tensor& queries, const Heads& heads) {
  return {queries.device(), DType::kF32, {queries.rows(), heads.queries}};
}

}  // namespace

Var attention(Tape& tape, const Var& qkv, const Heads& heads, const std::vector<Span>& spans,
              const AttentionRule& rule) {
  const Tensor& x = qkv.value;
  check_heads(x, heads);
  require(rule.causal || rule.window == 0, "attention: only a causal rule has a window");
  if (auto found = fused_attention(tape, qkv, heads, spans, rule)) return *found;
  const Tensor lse = lse_for(x, heads);
  const Problem problem(x, x.matrix().from(0, heads.query_width()), heads, spans, rule, lse);
  Var out(x.like({x.rows(), heads.query_width()}));
  attend(problem, out.value);
  if (rule.bias.table != nullptr) tape.use(*rule.bias.table);
  tape.record([problem, bias = rule.bias, qkv, lse, dout = out.grad] {
    const Tensor dqkv = qkv.value.like();
    attend_backward(problem, bias.table, dout->take(), dqkv.matrix(),
                    dqkv.matrix().from(0, problem.heads.query_width()));
    qkv.grad->add(dqkv);
  });
  return out;
}

Var cross_attention(Tape& tape, const Var& q, const Var& kv, const Heads& heads,
                    const std::vector<Span>& spans, float temperature) {
  require(q.value.width() == heads.query_width() && kv.value.width() == 2 * heads.key_width(),
          "cross_attention: the heads do not fit the inputs");
  if (auto found = fused_cross_attention(tape, q, kv, heads, spans, temperature)) return *found;
  const auto zeros_like = [](const Tensor& x) {
    return Tensor::zeros(x.device(), x.dtype(), x.shape());
  };
  const Tensor lse = lse_for(q.value, heads);
  const Problem problem(q.value, kv.value.matrix(), heads, spans,
                        {.causal = false, .temperature = temperature}, lse);
  Var out(zeros_like(q.value));
  attend(problem, out.value);
  tape.record([problem, q, kv, lse, zeros_like, dout = out.grad] {
    const Tensor dq = zeros_like(q.value);
    const Tensor dkv = zeros_like(kv.value);
    attend_backward(problem, nullptr, dout->take(), dq.matrix(), dkv.matrix());
    q.grad->add(dq);
    kv.grad->add(dkv);
  });
  return out;
}

Tensor cached_attention(const Tensor& qkv, const Tensor& cache, const Heads& heads,
                        const std::vector<Span>& spans, const AttentionRule& rule) {
  check_heads(qkv, heads);
  require(cache.width() == 2 * heads.key_width(), "attention: the cache does not fit the heads");
  for (const Span& span : spans) {
    require(span.keys.end <= cache.rows(), "attention: the cache is full");
    qkv.device().compute().launch(
        {span.queries.size(), cache.width(), qkv.dtype()},
        kernels::GatherRows{qkv.matrix().from(span.queries.begin, heads.query_width()),
                            cache.matrix().from(span.keys.end - span.queries.size()), nullptr, 1,
                            cache.width()});
  }
  const Tensor lse = lse_for(qkv, heads);
  Tensor out = qkv.like({qkv.rows(), heads.query_width()});
  attend(Problem(qkv, cache.matrix(), heads, spans, rule, lse), out);
  return out;
}

}  // namespace moiety::ops
