// Attention from GEMMs and a softmax, on one block of queries at a time. A block meets only the
// keys that it can see, and backward rebuilds its weights, so memory is linear in the length.
#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/expert_block.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/attention/blocked_plan.h"

namespace moiety::ops {
namespace {

using blocked::Block;
using blocked::Plan;

// GEMMs give fp32 scores and take weights in the storage type. In fp32 one buffer is both.
struct SquareScratch {
  Scratch fp32;
  Scratch stored;

  SquareScratch(Device& device, const Plan& plan)
      : fp32(plan.square_scratch(device, DType::kF32)),
        stored(plan.dtype == DType::kF32 ? fp32 : plan.square_scratch(device, plan.dtype)) {}
};

struct ForwardTask {
  Plan plan;
  Scratch::View scores, weights, query_sums;

  void operator()(Executor& executor, int64_t task, int worker) const {
    plan.each_block(task, [&](const Block& block) {
      const Operand own = square(weights.of(worker), block);
      const kernels::ScoreBlock scored = plan.score(executor, block, scores.of(worker));
      executor.launch(plan.grid(block),
                      kernels::MaskedSoftmax{scored, own.matrix,
                                             block.first_run ? Matrix{} : query_sums.of(worker)});
      plan.add_to_queries(executor, block, own, plan.x.v, plan.x.out, query_sums.of(worker));
    });
  }
};

struct BackwardTask {
  Plan plan;
  AttentionOperands dx;
  Matrix dbias_parts;  // may be absent
  Scratch::View scores, weights, dweights, dscores, query_sums;
  Scratch::View sums;  // fp32 [keys, batch · (size + value size)]: a task's dK, and then its dV

  int64_t first_dv() const { return plan.batch * plan.heads.size; }

  void operator()(Executor& executor, int64_t task, int worker) const {
    const Range keys = plan.keys_of(task);
    const Matrix own = sums.of(plan.shares > 1 ? static_cast<int>(task) : worker);
    executor.fill_bytes(own.data, 0, keys.size() * own.stride * size_of(DType::kF32));
    plan.each_block(task, [&](const Block& block) {
      run_block(executor, block, worker, own.from(block.keys.begin - keys.begin));
    });
    if (plan.shares == 1) store(executor, task, own);
  }

  // Once all tasks are done that share the keys of this one, which is their first.
  void add_shares(Executor& executor, int task) const {
    const Matrix total = sums.of(task);
    for (int share = 1; share < plan.shares; ++share) {
      executor.launch(
          {plan.keys_of(task).size(), total.stride},
          kernels::ScaleAndAdd{{}, sums.of(task + share), total, total.stride, 1, true});
    }
    store(executor, task, total);
  }

  void run_block(Executor& executor, const Block& block, int worker, Matrix dkv) const {
    const auto in = [&](const Scratch::View& scratch) { return square(scratch.of(worker), block); };
    const kernels::ScoreBlock scored = plan.score(executor, block, scores.of(worker));
    executor.gemm(plan.to_square(block, dx.out, plan.x.v, in(dweights)));
    executor.launch(plan.grid(block),
                    kernels::MaskedSoftmaxBackward{
                        scored, in(dweights).matrix, in(weights).matrix, in(dscores).matrix,
                        plan.queries_in(plan.x.out, block).matrix,
                        plan.queries_in(dx.out, block).matrix, plan.heads.value_size});
    if (dbias_parts.present()) {
      executor.launch(plan.grid(block),
                      kernels::ScoreBiasBackward{
                          scored, plan.kinds_in(block), in(dscores).matrix,
                          dbias_parts.from(block.queries.begin, plan.first_bias(block))});
    }
    executor.gemm(plan.add_to_keys(block, in(weights), dx.out, dkv.from(0, first_dv())));
    executor.gemm(plan.add_to_keys(block, in(dscores), plan.x.q, dkv));
    plan.add_to_queries(executor, block, in(dscores), plan.x.k, dx.q, query_sums.of(worker));
  }

  void store(Executor& executor, int64_t task, Matrix from) const {
    store(executor, task, from, dx.k);
    store(executor, task, from.from(0, first_dv()), dx.v);
  }

  // Casts a task's sums into their heads of `to`, in one launch if those heads touch.
  void store(Executor& executor, int64_t task, Matrix from, const HeadMatrix& to) const {
    const Range keys = plan.keys_of(task);
    const int64_t at_once = to.columns.stride == to.columns.size ? plan.batch : 1;
    const int64_t width = at_once * to.columns.size;
    for (int64_t head = 0; head < plan.batch; head += at_once) {
      executor.launch({keys.size(), width, plan.dtype},
                      kernels::CastFromFloat{from.from(0, head * to.columns.size),
                                             to.from(keys.begin, plan.key_head_of(task) + head),
                                             width, keys.size() * width});
    }
  }
};

std::vector<Tensor> blocked_backward(const AttentionProblem& problem, const Tensor& out,
                                     const Tensor& lse, const Tensor& dout) {
  Device& device = dout.device();
  const Plan plan(problem, out, lse);
  std::vector<Tensor> dx = problem.new_gradients(plan.dtype);
  const SquareScratch scores(device, plan);
  const SquareScratch dscores(device, plan);
  const Scratch query_sums = plan.query_scratch(device, plan.heads.size);
  const Scratch sums(device, DType::kF32, plan.longest,
                     plan.batch * (plan.heads.size + plan.heads.value_size));
  const Parameter* bias = problem.options.bias.table;
  const Tensor dbias_parts = requires_grad(bias)
                                 ? Tensor::zeros(device, DType::kF32, {dout.rows(), bias->size()})
                                 : Tensor();
  const BackwardTask task{.plan = plan,
                          .dx = problem.operands(dx, dout),
                          .dbias_parts = dbias_parts.matrix(),
                          .scores = scores.fp32.view(),
                          .weights = scores.stored.view(),
                          .dweights = dscores.fp32.view(),
                          .dscores = dscores.stored.view(),
                          .query_sums = query_sums.view(),
                          .sums = sums.view()};
  const std::vector<int64_t> costs = plan.costs();
  device.run_tasks("attention backward", costs, task);
  for (int first = 0; plan.shares > 1 && first < std::ssize(costs); first += plan.shares)
    task.add_shares(device.compute(), first);
  if (requires_grad(bias)) add_column_sums(bias->grad(), dbias_parts);
  return dx;
}

}  // namespace

AttentionBackward blocked_attention(const AttentionProblem& problem, const Tensor& out) {
  Device& device = out.device();
  const Tensor lse(device, DType::kF32, {out.rows(), problem.heads.queries});
  const Plan plan(problem, out, lse);
  const SquareScratch scratch(device, plan);
  const Scratch query_sums = plan.query_scratch(device, plan.heads.value_size);
  device.run_tasks(
      "attention", plan.costs(),
      ForwardTask{plan, scratch.fp32.view(), scratch.stored.view(), query_sums.view()});
  problem.add_sinks(out, lse, 1);
  return [out, lse](const AttentionProblem& same, const Tensor& dout) {
    same.add_sink_gradient(out, dout, lse, 1);
    return blocked_backward(same, out, lse, dout);
  };
}

// For each task at once: a block of scores and of weights, their gradients, and fp32 sums for the
// gradients of queries, keys and values.
int64_t blocked_attention_scratch_bytes(const Heads& heads, int64_t length, DType precision,
                                        const Tiling& tiling, int workers) {
  const int64_t queries = smaller(length, blocked::block_height(tiling, length));
  const int64_t keys = smaller(length, blocked::longest_run(tiling, queries));
  const int64_t word = size_of(DType::kF32);
  const int64_t score = by_storage(precision, word, word + size_of(precision));
  const int64_t sums = (length + (keys < length ? queries : 0)) * (heads.size + heads.value_size);
  return (tiling.small_tasks ? workers : heads.keys) *
         (2 * score * queries * padded_width(keys) + word * sums);
}

}  // namespace moiety::ops
