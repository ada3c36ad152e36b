#include "runtime/core/work.h"

#include <algorithm>
#include <tuple>

#include "runtime/core/fused_attention.h"

namespace moiety {
namespace {

double product_of(int64_t first, int64_t second) {
  return static_cast<double>(first) * static_cast<double>(second);
}

// With so many copies of b, and of c.
DeclaredWork work_with(const Gemm& product, int64_t stacked_b, int64_t stacked_c) {
  const auto& [a, b, c] = std::tie(product.a.matrix, product.b.matrix, product.c.matrix);
  const int64_t written = size_of(c.dtype) * (product.accumulate ? 2 : 1);
  const double of_a = product_of(product.m * product.k, size_of(a.dtype)) / product.a.top_k;
  const double of_b =
      product_of(product.k * product.n, size_of(b.dtype) * stacked_b) / product.b.top_k;
  const double bytes = (a.data == b.data ? std::max(of_a, of_b) : of_a + of_b) +
                       product_of(product.m * product.n, written * stacked_c);
  return {{1, product_of(product.m * product.n, 2 * product.k * product.batch),
           bytes * static_cast<double>(product.batch)},
          a.dtype == DType::kBF16 ? Arithmetic::kBf16 : Arithmetic::kFp32,
          product.serves};
}

}  // namespace

DeclaredWork work_of(const Gemm& product) { return work_with(product, 1, 1); }

DeclaredWork work_of(const GroupedGemm& product) {
  const int64_t groups = product.groups.size();
  DeclaredWork work = product.whole.a.transposed ? work_with(product.whole, 1, groups)
                                                 : work_with(product.whole, groups, 1);
  if (work.arithmetic == Arithmetic::kBf16) work.arithmetic = Arithmetic::kGrouped;
  return work;
}

DeclaredWork work_of(const GroupedGemm& product, const SwiGluEpilogue& swiglu) {
  DeclaredWork work = work_of(product);
  // `work` has counted one write of the product's size.
  const double result = product_of(product.whole.m * product.whole.n, size_of(DType::kBF16));
  if (swiglu.pass == SwiGluEpilogue::Pass::kForward)
    work.bytes += swiglu.projected.present() ? result / 2 : -result / 2;
  if (swiglu.pass == SwiGluEpilogue::Pass::kBackward) work.bytes += 4 * result;
  return work;
}

DeclaredWork work_of(const AttentionShape& shape, AttentionPass pass) {
  double pairs = product_of(shape.queries, shape.keys);
  if (shape.causal) {
    const int64_t window = shape.window == 0 ? shape.keys : smaller(shape.window, shape.keys);
    // So many queries see less than the window.
    const int64_t early = larger(0, window - (shape.keys - shape.queries));
    pairs = product_of(shape.queries, window) - product_of(early, early) / 2;
  }
  const bool backward = pass == AttentionPass::kBackward;
  // Backward has twice the products, and computes the scores again.
  const int64_t depth = backward ? 2 * shape.kv_size() + shape.head_size : shape.kv_size();
  const int64_t rows = shape.queries * shape.query_heads + shape.keys * shape.key_heads;
  return {{1, pairs * product_of(2 * depth, shape.batch * shape.query_heads),
           product_of(shape.batch * rows, shape.kv_size() * (backward ? 4 : 2))},
          Arithmetic::kAttention};
}

}  // namespace moiety
