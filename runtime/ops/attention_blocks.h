// How attention is cut into tasks and blocks. Only attention.cc needs this.
#pragma once

#include <cmath>

#include "runtime/kernels/softmax.h"
#include "runtime/ops/attention.h"

namespace moiety::ops::blocked {

inline constexpr int64_t kAlignedColumns = 16;

// Some queries of one span, for one query head of each of a task's key heads.
struct Block {
  Range queries;
  Range keys;
  int64_t diagonal;  // where the first query stands among `keys`
  int64_t query_head;
  int64_t key_head;
};

// A task is the spans that share their first key, and `batch` key heads, which its GEMMs take as a
// batch. So no two tasks add to the gradient of one key.
struct Problem {
  Heads heads;
  std::vector<Span> spans;
  std::vector<Range> families;  // of spans
  bool causal;
  int64_t window;
  float scale;
  int64_t batch;
  int64_t block_queries = 0;
  int64_t longest = 0;  // the most keys in a span
  Matrix q, kv;
  float* lse;         // [rows, query heads]
  const float* bias;  // may be null
  kernels::ScoreKinds kinds;

  Problem(const Tensor& queries, Matrix keys_and_values, const Heads& shape, std::vector<Span> all,
          const AttentionRule& rule, const Tensor& statistics)
      : heads(shape),
        spans(std::move(all)),
        causal(rule.causal),
        window(rule.window == 0 ? INT32_MAX : rule.window),
        scale(1.0F / std::sqrt(static_cast<float>(heads.size)) / rule.temperature),
        batch(queries.device().tiling().small_tasks ? 1 : heads.keys),
        q(queries.matrix()),
        kv(keys_and_values),
        lse(statistics.data<float>()),
        bias(rule.bias.table == nullptr ? nullptr : rule.bias.table->value.data<float>()),
        kinds{rule.bias.query_kinds.data<float>(), rule.bias.key_kinds.data<float>(),
              rule.bias.kinds} {
    for (int64_t index = 0; index < std::ssize(spans); ++index) {
      const Span& span = spans[index];
      longest = larger(longest, span.keys.size());
      block_queries = larger(block_queries, span.queries.size());
      if (index == 0 || span.keys.begin != spans[index - 1].keys.begin) {
        families.push_back({index, index});
      }
      ++families.back().end;
    }
    // A core packs the keys anew for each block, so with many keys, higher blocks repay their
    // larger masked corner.
    const Tiling& tiling = queries.device().tiling();
    const int64_t height = tiling.small_tasks ? smaller(1 + smaller(longest, window) / 2048, 3) : 1;
    block_queries = smaller(block_queries, height * tiling.attention_queries);
  }

  int64_t group() const { return heads.queries / heads.keys; }
  int64_t tasks_per_family() const { return heads.keys / batch; }
  Range family_of(int64_t task) const { return families[task / tasks_per_family()]; }
  Range keys_of(int64_t task) const { return spans[family_of(task).end - 1].keys; }
  int64_t key_head_of(int64_t task) const { return task % tasks_per_family() * batch; }

  std::vector<int64_t> costs() const {
    std::vector<int64_t> result;
    for (const Range family : families) {
      int64_t cost = 0;
      for (int64_t index = family.begin; index < family.end; ++index) {
        cost += spans[index].queries.size() * smaller(spans[index].keys.size(), window);
      }
      result.insert(result.end(), tasks_per_family(), cost);
    }
    return result;
  }

  Scratch square_scratch(Device& device, DType dtype) const {
    const int64_t keys = smaller(longest, window + block_queries + kAlignedColumns);
    return {device, dtype, batch * block_queries, padded_width(keys)};
  }

  void each_block(int64_t task, const auto& visit) const {
    for (int64_t index = family_of(task).begin; index < family_of(task).end; ++index) {
      const Span& span = spans[index];
      // Queries that see every key might as well stand behind them all.
      const int64_t before = span.keys.size() - (causal ? span.queries.size() : 0);
      for (int64_t first = 0; first < span.queries.size(); first += block_queries) {
        const int64_t end = smaller(first + block_queries, span.queries.size());
        const int64_t first_key =
            larger(0, before + first - window + 1) / kAlignedColumns * kAlignedColumns;
        const Range keys{span.keys.begin + first_key,
                         smaller(span.keys.end, span.keys.begin + before + end)};
        for (int64_t member = 0; member < group(); ++member) {
          visit(Block{{span.queries.begin + first, span.queries.begin + end},
                      keys,
                      before + first - first_key,
                      key_head_of(task) * group() + member,
                      key_head_of(task)});
        }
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

  // Scratch space as one [queries, keys] matrix for each head.
  static Operand square(Matrix scratch, const Block& block, bool turned = false) {
    scratch.stride = padded_width(block.keys.size());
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

  kernels::ScoreKinds kinds_in(const Block& block) const {
    return {kinds.of_queries + block.queries.begin, kinds.of_keys + block.keys.begin, kinds.count};
  }
  int64_t first_bias(const Block& block) const {
    return block.query_head * kinds.count * kinds.count;
  }

  kernels::ScoreBlock score(Executor& executor, const Block& block, Matrix scratch) const {
    const Operand scores = square(scratch, block);
    executor.gemm(to_square(block, queries_in(q, block), keys(block, true), scores));
    const kernels::ScoreBlock scored{scores.matrix,
                                     block.queries.size(),
                                     block.keys.size(),
                                     block.diagonal,
                                     window,
                                     scale,
                                     lse + block.queries.begin * heads.queries + block.query_head,
                                     heads.queries,
                                     group()};
    if (bias != nullptr) {
      executor.launch(grid(block),
                      kernels::AddScoreBias{scored, kinds_in(block), bias + first_bias(block)});
    }
    return scored;
  }

  Grid grid(const Block& block) const {
    return {batch * block.queries.size(), block.keys.size(), q.dtype};
  }
};

}  // namespace moiety::ops::blocked
