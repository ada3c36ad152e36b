#include "runtime/ops/attention/largest_logits.h"

#include "runtime/kernels/update.h"

namespace moiety::ops {
namespace {

constexpr int64_t kLogitKeys = 1024;  // whose scores exist at once

}  // namespace

int64_t largest_logits_bytes(int64_t key_heads, int64_t length, const Tiling& tiling) {
  return size_of(DType::kF32) * key_heads * smaller(length, tiling.attention_queries) *
             (padded_width(smaller(length, kLogitKeys)) + 1) +
         2 * Pool::kAlignment;
}

void raise_to_largest_logits(const Tensor& largest, const Qkv& qkv, const std::vector<Span>& spans,
                             const AttentionOptions& options) {
  Device& device = largest.device();
  int64_t block = 0;
  int64_t longest = 0;
  for (const Span& span : spans) {
    block = larger(block, smaller(span.queries.size(), device.tiling().attention_queries));
    longest = larger(longest, span.keys.size());
  }
  if (block == 0) return;
  Stream& stream = device.compute();
  const Interval named(stream, "largest logits");
  const HeadColumns& q = qkv.q.columns;
  const HeadColumns& k = qkv.k.columns;
  const int64_t group = q.count / k.count;
  const Tensor scores(device, DType::kF32,
                      {k.count * block, padded_width(smaller(longest, kLogitKeys))});
  const Tensor of_queries = Tensor::zeros(device, DType::kF32, {k.count, block});
  const int64_t window = options.window > 0 ? options.window : longest + block;

  // The first query sees no key after `diagonal`. One GEMM takes a query head of every group.
  const auto measure = [&](Range queries, Range keys, int64_t diagonal) {
    for (int64_t member = 0; member < group; ++member) {
      stream.gemm({queries.size(), keys.size(), q.size,
                   plain(qkv.q.var.value.matrix().from(queries.begin, q.start_of(member)),
                         group * q.stride),
                   transposed(qkv.k.var.value.matrix().from(keys.begin, k.first), k.stride),
                   plain(scores.matrix(), queries.size() * scores.width()), false, k.count});
      stream.launch({k.count * queries.size(), keys.size()},
                    kernels::LargestScores{
                        scores.matrix(), queries.size(), keys.size(), diagonal - keys.begin, window,
                        options.scale.value_or(softmax_scale(q.size)), of_queries.matrix()});
    }
  };
  for (const Span& span : spans) {
    for (int64_t first = span.queries.begin; first < span.queries.end; first += block) {
      const Range queries{first, smaller(first + block, span.queries.end)};
      const int64_t diagonal = span.keys.end - (options.causal ? span.queries.end - first : 1);
      const int64_t end = smaller(span.keys.end, diagonal + queries.size());
      for (int64_t key = larger(span.keys.begin, diagonal + 1 - window); key < end;
           key += kLogitKeys)
        measure(queries, {key, smaller(key + kLogitKeys, end)}, diagonal);
    }
  }
  // Over each head's queries, as if they were the keys of one query.
  stream.launch({k.count, block},
                kernels::LargestScores{
                    of_queries.matrix(), 1, block, block - 1, block, 1, {largest.raw(), 1}});
}

}  // namespace moiety::ops
