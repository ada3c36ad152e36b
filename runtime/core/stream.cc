#include "runtime/core/stream.h"

#include "runtime/core/error.h"

namespace moiety {

void Executor::gemm(const Gemm& product) {
  if (product.m == 0 || product.n == 0 || product.batch == 0) return;
  const DType input = product.a.matrix.dtype;
  const DType output = product.c.matrix.dtype;
  require(input == product.b.matrix.dtype && (output == input || output == DType::kF32),
          "gemm: the operands' types do not agree");
  require(product.k > 0 || product.accumulate, "gemm: an empty sum can only be accumulated");
  if (product.k > 0) run_gemm(product);
}

}  // namespace moiety
