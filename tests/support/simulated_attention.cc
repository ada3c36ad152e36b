#include "tests/support/simulated_attention.h"

#include <cblas.h>

#include <algorithm>
#include <cmath>

#include "runtime/core/error.h"

namespace moiety::test {
namespace {

using Floats = std::vector<float>;

// One sequence of a call. A head is [length, size], and its scores are [length, length].
struct SimulatedSequence {
  AttentionShape shape;
  AttentionData data;
  int64_t index;
  int length = static_cast<int>(shape.length);
  int size = static_cast<int>(shape.head_size);
  float scale = 1 / std::sqrt(static_cast<float>(size));

  BFloat16* row(void* first, int64_t stride, int64_t head, int64_t position) const {
    require(reinterpret_cast<uintptr_t>(first) % 16 == 0 && stride % 8 == 0,
            "fused attention: a row is not aligned");
    return static_cast<BFloat16*>(first) + (index * length + position) * stride + head * size;
  }

  Floats read(void* first, int64_t stride, int64_t head) const {
    Floats values(shape.length * size);
    for (int64_t i = 0; i < length; ++i) {
      std::transform(row(first, stride, head, i), row(first, stride, head, i) + size,
                     &values[i * size], [](BFloat16 value) { return widen(value); });
    }
    return values;
  }

  void write(void* first, int64_t stride, int64_t head, const Floats& values) const {
    for (int64_t i = 0; i < length; ++i) {
      std::transform(&values[i * size], &values[i * size] + size, row(first, stride, head, i),
                     narrow<BFloat16>);
    }
  }

  // a · bᵀ
  Floats pairs(const Floats& a, const Floats& b) const {
    Floats result(shape.length * length);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, length, length, size, 1, a.data(), size,
                b.data(), size, 0, result.data(), length);
    return result;
  }

  Floats plus_mixed(Floats sum, const Floats& weights, CBLAS_TRANSPOSE turn,
                    const Floats& rows) const {
    sum.resize(rows.size());
    cblas_sgemm(CblasRowMajor, turn, CblasNoTrans, length, size, length, 1, weights.data(), length,
                rows.data(), size, 1, sum.data(), size);
    return sum;
  }

  // Backward trusts the log-sums that forward left, as cuDNN does.
  Floats softmax(const Floats& scores, int64_t head, bool forward) const {
    Floats weights(scores.size());
    for (int64_t i = 0; i < length; ++i) {
      const float* in = &scores[i * length];
      float* out = &weights[i * length];
      float& log_sum = data.log_sums[(index * shape.query_heads + head) * length + i];
      const int64_t first = shape.window == 0 ? 0 : larger(0, i + 1 - shape.window);
      if (forward) {
        double sum = 0;
        for (int64_t j = first; j <= i; ++j) sum += std::exp(double{in[j] * scale});
        log_sum = static_cast<float>(std::log(sum));
      }
      for (int64_t j = first; j <= i; ++j) out[j] = expf(in[j] * scale - log_sum);
    }
    return weights;
  }

  void run(int64_t key_head, bool forward) const {
    const Floats k = read(data.k, shape.qkv_stride, key_head);
    const Floats v = read(data.v, shape.qkv_stride, key_head);
    Floats dk;
    Floats dv;
    const int64_t group = shape.query_heads / shape.key_heads;
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      const Floats q = read(data.q, shape.qkv_stride, head);
      const Floats weights = softmax(pairs(q, k), head, forward);
      if (forward) {
        write(data.out, shape.out_stride, head, plus_mixed({}, weights, CblasNoTrans, v));
        continue;
      }
      const Floats out = read(data.out, shape.out_stride, head);
      const Floats dout = read(data.dout, shape.out_stride, head);
      Floats dscores = pairs(dout, v);
      for (int64_t i = 0; i < length; ++i) {
        const float mean = cblas_sdot(size, &out[i * size], 1, &dout[i * size], 1);
        float* gradient = &dscores[i * length];
        const float* weight = &weights[i * length];
        for (int64_t j = 0; j < length; ++j) gradient[j] = weight[j] * (gradient[j] - mean) * scale;
      }
      write(data.dq, shape.qkv_stride, head, plus_mixed({}, dscores, CblasNoTrans, k));
      dk = plus_mixed(dk, dscores, CblasTrans, q);
      dv = plus_mixed(dv, weights, CblasTrans, dout);
    }
    if (forward) return;
    write(data.dk, shape.qkv_stride, key_head, dk);
    write(data.dv, shape.qkv_stride, key_head, dv);
  }
};

}  // namespace

std::optional<int64_t> SimulatedAttention::workspace_bytes(const AttentionShape& shape,
                                                           Pass /*pass*/) {
  require(shape.batch * shape.query_heads * shape.length * shape.length <= most_scores(),
          "fused attention: the workspace is not bounded");
  if (shape.head_size > 128) return std::nullopt;
  return 0;
}

void SimulatedAttention::run(const AttentionShape& shape, Pass pass, const AttentionData& data,
                             void* /*workspace*/) {
  stream_.enqueue([=] {
    for (int64_t index = 0; index < shape.batch; ++index) {
      for (int64_t key_head = 0; key_head < shape.key_heads; ++key_head) {
        SimulatedSequence{shape, data, index}.run(key_head, pass == Pass::kForward);
      }
    }
  });
}

}  // namespace moiety::test
