// Attention from GEMMs and a softmax, on one block of queries at a time. A block meets only the
// keys that it can see, and backward rebuilds its weights, so memory is linear in the length.
#include "runtime/ops/attention.h"

#include <cmath>

#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/gather.h"
#include "runtime/kernels/softmax.h"
#include "runtime/ops/fused_attention.h"

namespace moiety::ops {
namespace {

constexpr int64_t kAlignedColumns = 16;

void check_heads(const Tensor& qkv, const Heads& heads) {
  require(qkv.width() == heads.width() && heads.queries % heads.keys == 0,
          "attention: the heads do not fit the input");
}

// Some queries of one span, for one query head of each of a task's key heads.
struct Block {
  Range queries;
  Range keys;
  int64_t diagonal;  // where the first query stands among `keys`
  int64_t query_head;
  int64_t key_head;
};

// A task is one span and `batch` key heads, which its GEMMs take as a batch.
struct Problem {
  Heads heads;
  std::vector<Span> spans;
  int64_t window;
  int64_t batch;
  int64_t block_queries = 0;
  int64_t longest = 0;  // the most keys in a span
  Matrix q, kv;
  float* log_sums;  // [rows, query heads]

  Problem(const Tensor& qkv, Matrix keys_and_values, const Heads& shape, std::vector<Span> all,
          int64_t visible, const Tensor& statistics)
      : heads(shape),
        spans(std::move(all)),
        window(visible == 0 ? INT32_MAX : visible),
        batch(qkv.device().tiling().small_tasks ? 1 : heads.keys),
        q(qkv.matrix()),
        kv(keys_and_values),
        log_sums(statistics.data<float>()) {
    for (const Span& span : spans) {
      longest = larger(longest, span.keys.size());
      block_queries = larger(block_queries, span.queries.size());
    }
    block_queries = smaller(block_queries, qkv.device().tiling().attention_queries);
  }

  int64_t group() const { return heads.queries / heads.keys; }
  int64_t tasks_per_span() const { return heads.keys / batch; }
  const Span& span_of(int64_t task) const { return spans[task / tasks_per_span()]; }
  int64_t key_head_of(int64_t task) const { return task % tasks_per_span() * batch; }

  std::vector<int64_t> costs() const {
    std::vector<int64_t> result;
    for (const Span& span : spans) {
      result.insert(result.end(), tasks_per_span(),
                    span.queries.size() * smaller(span.keys.size(), window));
    }
    return result;
  }

  Scratch square_scratch(Device& device, DType dtype) const {
    const int64_t keys = smaller(longest, window + block_queries + kAlignedColumns);
    return {device, dtype, batch * block_queries, round_up(keys, kAlignedColumns)};
  }

  void each_block(int64_t task, const auto& visit) const {
    const Span& span = span_of(task);
    const int64_t cached = span.keys.size() - span.queries.size();
    for (int64_t first = 0; first < span.queries.size(); first += block_queries) {
      const int64_t end = smaller(first + block_queries, span.queries.size());
      const int64_t first_key =
          larger(0, cached + first - window + 1) / kAlignedColumns * kAlignedColumns;
      for (int64_t member = 0; member < group(); ++member) {
        visit(Block{{span.queries.begin + first, span.queries.begin + end},
                    {span.keys.begin + first_key, span.keys.begin + cached + end},
                    cached + first - first_key,
                    key_head_of(task) * group() + member,
                    key_head_of(task)});
      }
    }
  }

  // The block's part of a matrix laid out like the queries, like the keys, or like the values.
  Operand queries_in(Matrix matrix, const Block& block, bool turned = false) const {
    return {matrix.from(block.queries.begin, block.query_head * heads.size), turned,
            group() * heads.size};
  }
  Operand keys(const Block& block, bool turned = false) const {
    return {kv.from(block.keys.begin, block.key_head * heads.size), turned, heads.size};
  }
  Operand values(const Block& block, bool turned = false) const {
    return {keys(block).matrix.from(0, heads.key_width()), turned, heads.size};
  }

  // Scratch space as one tight [queries, keys] matrix for each head.
  static Operand square(Matrix scratch, const Block& block, bool turned = false) {
    scratch.stride = round_up(block.keys.size(), kAlignedColumns);
    return {scratch, turned, block.queries.size() * scratch.stride};
  }

  // [queries, size] by [size, keys]; [queries, keys] by [keys, size]; [keys, queries] by
  // [queries, size].
  Gemm to_square(const Block& block, Operand a, Operand b, Operand c) const {
    return {block.queries.size(), block.keys.size(), heads.size, a, b, c, false, batch};
  }
  Gemm to_queries(const Block& block, Operand a, Operand b, Operand c) const {
    return {block.queries.size(), heads.size, block.keys.size(), a, b, c, false, batch};
  }
  Gemm add_to_keys(const Block& block, Operand a, Operand b, Operand c) const {
    return {block.keys.size(), heads.size, block.queries.size(), a, b, c, true, batch};
  }

  kernels::ScoreBlock score(Executor& executor, const Block& block, Matrix scratch) const {
    const Operand scores = square(scratch, block);
    executor.gemm(to_square(block, queries_in(q, block), keys(block, true), scores));
    return {scores.matrix,
            block.queries.size(),
            block.keys.size(),
            block.diagonal,
            window,
            1.0F / std::sqrt(static_cast<float>(heads.size)),
            log_sums + block.queries.begin * heads.queries + block.query_head,
            heads.queries,
            group()};
  }

  Grid grid(const Block& block) const {
    return {batch * block.queries.size(), block.keys.size(), q.dtype};
  }
};

// GEMMs give fp32 scores and take weights in the storage type. In fp32 one buffer is both.
struct SquareScratch {
  Scratch wide;
  Scratch stored;

  SquareScratch(Device& device, const Problem& problem)
      : wide(problem.square_scratch(device, DType::kF32)),
        stored(problem.q.dtype == DType::kF32 ? wide
                                              : problem.square_scratch(device, problem.q.dtype)) {}
};

Tensor attend(const Tensor& qkv, const Problem& problem) {
  Tensor out = qkv.like({qkv.rows(), problem.heads.query_width()});
  const SquareScratch scratch(qkv.device(), problem);
  qkv.device().run_tasks(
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
  return out;
}

struct BackwardTask {
  Problem problem;
  Matrix dout, dqkv;
  Scratch::View scores, weights, dweights, dscores;
  Scratch::View sums;  // fp32 [keys, 2 · batch · size]: the gradients of keys, then of values

  void operator()(Executor& executor, int64_t task, int worker) const {
    const Heads& heads = problem.heads;
    const Range keys = problem.span_of(task).keys;
    const int64_t width = problem.batch * heads.size;
    executor.fill_bytes(sums.of(worker).data, 0, keys.size() * 2 * width * size_of(DType::kF32));
    problem.each_block(task, [&](const Block& block) {
      run_block(executor, block, worker, sums.of(worker).from(block.keys.begin - keys.begin));
    });
    for (const int64_t side : {0, 1}) {
      const int64_t column =
          heads.query_width() + side * heads.key_width() + problem.key_head_of(task) * heads.size;
      executor.launch({keys.size(), width, dqkv.dtype},
                      kernels::Narrow{sums.of(worker).from(0, side * width),
                                      dqkv.from(keys.begin, column), width, keys.size() * width});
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
    executor.gemm(problem.add_to_keys(block, square(weights, true), dy,
                                      plain(dkeys.from(0, problem.batch * size), size)));
    executor.gemm(problem.add_to_keys(block, square(dscores, true),
                                      problem.queries_in(problem.q, block), plain(dkeys, size)));
    executor.gemm(problem.to_queries(block, square(dscores), problem.keys(block),
                                     problem.queries_in(dqkv, block)));
  }
};

Tensor attend_backward(const Tensor& qkv, const Problem& problem, const Tensor& dout) {
  Device& device = qkv.device();
  Tensor dqkv = qkv.like();
  const SquareScratch forward(device, problem);
  const SquareScratch backward(device, problem);
  const Scratch sums(device, DType::kF32, problem.longest, 2 * problem.batch * problem.heads.size);
  device.run_tasks("attention backward", problem.costs(),
                   BackwardTask{problem, dout.matrix(), dqkv.matrix(), forward.wide.view(),
                                forward.stored.view(), backward.wide.view(), backward.stored.view(),
                                sums.view()});
  return dqkv;
}

}  // namespace

Var attention(Tape& tape, const Var& qkv, const Heads& heads, const std::vector<Span>& spans,
              int64_t window) {
  const Tensor& x = qkv.value;
  check_heads(x, heads);
  if (std::optional<Var> fused = fused_attention(tape, qkv, heads, spans, window)) return *fused;
  const Tensor log_sums(x.device(), DType::kF32, {x.rows(), heads.queries});
  const Problem problem(x, x.matrix().from(0, heads.query_width()), heads, spans, window, log_sums);
  Var out(attend(x, problem));
  tape.record([problem, qkv, log_sums, dout = out.grad] {
    qkv.grad->add(attend_backward(qkv.value, problem, dout->take()));
  });
  return out;
}

Tensor cached_attention(const Tensor& qkv, const Tensor& cache, const Heads& heads,
                        const std::vector<Span>& spans, int64_t window) {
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
  const Tensor log_sums(qkv.device(), DType::kF32, {qkv.rows(), heads.queries});
  return attend(qkv, Problem(qkv, cache.matrix(), heads, spans, window, log_sums));
}

}  // namespace moiety::ops
