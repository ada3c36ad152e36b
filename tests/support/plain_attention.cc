#include "tests/support/plain_attention.h"

#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/base/error.h"

namespace moiety::test {
namespace {

using Floats = std::vector<float>;

// One sequence of a call. A head is [rows, size], and its scores are [queries, keys].
struct PlainSequence {
  AttentionShape shape;
  AttentionData data;
  int64_t index;
  int queries = static_cast<int>(shape.queries);
  int keys = static_cast<int>(shape.keys);
  int size = static_cast<int>(shape.head_size);

  BFloat16* row(void* first, int64_t rows, int64_t stride, int64_t head, int64_t position) const {
    return static_cast<BFloat16*>(first) + (index * rows + position) * stride + head * size;
  }

  Floats read(void* first, int64_t rows, int64_t stride, int64_t head) const {
    Floats values(rows * size);
    for (int64_t i = 0; i < rows; ++i) {
      const BFloat16* in = row(first, rows, stride, head, i);
      std::transform(in, in + size, &values[i * size],
                     [](BFloat16 value) { return to_float(value); });
    }
    return values;
  }

  void write(void* first, int64_t stride, int64_t head, const Floats& values) const {
    const int64_t rows = std::ssize(values) / size;
    for (int64_t i = 0; i < rows; ++i) {
      std::transform(&values[i * size], &values[i * size] + size, row(first, rows, stride, head, i),
                     from_float<BFloat16>);
    }
  }

  // a · bᵀ
  Floats pairs(const Floats& a, const Floats& b) const {
    Floats result(shape.queries * keys);
    dnnl_sgemm('N', 'T', queries, keys, size, 1, a.data(), size, b.data(), size, 0, result.data(),
               keys);
    return result;
  }

  // sum + weights · rows, or sum + weightsᵀ · rows
  Floats plus_mixed(Floats sum, const Floats& weights, bool transposed, const Floats& rows) const {
    const auto [outer, inner] = transposed ? std::pair(keys, queries) : std::pair(queries, keys);
    sum.resize(outer * shape.head_size);
    dnnl_sgemm(transposed ? 'T' : 'N', 'N', outer, size, inner, 1, weights.data(), keys,
               rows.data(), size, 1, sum.data(), size);
    return sum;
  }

  Range seen_by(int64_t query) const {
    if (!shape.causal) return {0, shape.padded ? data.key_lengths[index] : keys};
    const int64_t end = query + 1 + keys - queries;
    return {shape.window == 0 ? 0 : larger(0, end - shape.window), end};
  }

  // Backward trusts the log-sums that forward left, as cuDNN does.
  Floats softmax(const Floats& scores, int64_t head, bool forward) const {
    Floats weights(scores.size());
    for (int64_t i = 0; i < queries; ++i) {
      const float* in = &scores[i * keys];
      float* out = &weights[i * keys];
      float& log_sum = data.lse[(index * shape.query_heads + head) * queries + i];
      const auto [first, end] = seen_by(i);
      if (forward) {
        double sum = 0;
        for (int64_t j = first; j < end; ++j) sum += std::exp(double{in[j] * shape.scale});
        log_sum = static_cast<float>(std::log(sum));
      }
      for (int64_t j = first; j < end; ++j) out[j] = expf(in[j] * shape.scale - log_sum);
    }
    return weights;
  }

  void write_key_gradient(void* first, int64_t head, Floats values) const {
    std::fill(values.begin(), values.begin() + seen_by(0).begin * size, NAN);
    std::fill(values.begin() + seen_by(queries - 1).end * size, values.end(), NAN);
    write(first, shape.dkv_stride, head, values);
  }

  void run(int64_t key_head, bool forward) const {
    require(!shape.padded || (data.query_lengths[index] == queries && data.key_lengths[index] > 0 &&
                              data.key_lengths[index] <= keys),
            "fused attention: a length is wrong");
    const Floats k = read(data.k, keys, shape.kv_stride, key_head);
    const Floats v = read(data.v, keys, shape.kv_stride, key_head);
    Floats dk;
    Floats dv;
    for (int64_t head = key_head * shape.group(); head < (key_head + 1) * shape.group(); ++head) {
      const Floats q = read(data.q, queries, shape.q_stride, head);
      const Floats weights = softmax(pairs(q, k), head, forward);
      if (forward) {
        write(data.out, shape.out_stride, head, plus_mixed({}, weights, false, v));
        continue;
      }
      const Floats out = read(data.out, queries, shape.out_stride, head);
      const Floats dout = read(data.dout, queries, shape.out_stride, head);
      Floats dscores = pairs(dout, v);
      for (int64_t i = 0; i < queries; ++i) {
        const float mean =
            std::inner_product(&out[i * size], &out[i * size] + size, &dout[i * size], 0.0F);
        float* gradient = &dscores[i * keys];
        const float* weight = &weights[i * keys];
        for (int64_t j = 0; j < keys; ++j) {
          gradient[j] = weight[j] * (gradient[j] - mean) * shape.scale;
        }
      }
      write(data.dq, shape.q_stride, head, plus_mixed({}, dscores, false, k));
      dk = plus_mixed(dk, dscores, true, q);
      dv = plus_mixed(dv, weights, true, dout);
    }
    if (forward) return;
    write_key_gradient(data.dk, key_head, dk);
    write_key_gradient(data.dv, key_head, dv);
  }
};

void check_pointers(const AttentionShape& shape, AttentionPass pass, const AttentionData& data) {
  std::vector<const void*> used{data.q, data.k, data.v, data.out, data.lse};
  if (shape.padded) used.insert(used.end(), {data.query_lengths, data.key_lengths});
  if (pass == AttentionPass::kBackward)
    used.insert(used.end(), {data.dout, data.dq, data.dk, data.dv});
  for (const void* pointer : used) {
    require(pointer != nullptr && reinterpret_cast<uintptr_t>(pointer) % 16 == 0,
            "fused attention: a pointer is null or not aligned");
  }
}

}  // namespace

FusedAttention::Support PlainAttention::prepare(const AttentionShape& shape, AttentionPass pass) {
  for (const int64_t step :
       {shape.head_size, shape.q_stride, shape.kv_stride, shape.dkv_stride, shape.out_stride}) {
    require(step > 0 && step % 8 == 0, "fused attention: a row is not aligned");
  }
  require(
      shape.queries % 128 == 0 && shape.keys % 128 == 0 && shape.query_heads % shape.key_heads == 0,
      "fused attention: the sizes are not standard");
  require(shape.causal ? !shape.padded && shape.queries <= shape.keys : shape.window == 0,
          "fused attention: the masks do not go together");
  const bool smallest = shape.batch * shape.query_heads * shape.queries == 128;
  require(pass == AttentionPass::kForward || !limits().repeatable || smallest ||
              shape.scores() <= limits().most_scores,
          "fused attention: the workspace is not bounded");
  if (shape.head_size > limits().largest_head) return {"the head is too large"};
  prepared_.emplace(shape, pass);
  return {.workspace_bytes = attention_workspace_bytes(shape, pass, limits().repeatable)};
}

void PlainAttention::run(const AttentionShape& shape, AttentionPass pass, const AttentionData& data,
                         void* workspace) {
  require(prepared_.contains({shape, pass}), "fused attention: the shape was not prepared");
  check_pointers(shape, pass, data);
  queue(
      {shape, pass, data, workspace, attention_workspace_bytes(shape, pass, limits().repeatable)});
}

void PlainAttention::Call::compute() const {
  for (int64_t index = 0; index < shape.batch; ++index) {
    for (int64_t key_head = 0; key_head < shape.key_heads; ++key_head) {
      PlainSequence{shape, data, index}.run(key_head, pass == AttentionPass::kForward);
    }
  }
}

}  // namespace moiety::test
