// The keys that were selected for each query, and products with them.
#pragma once

#include "runtime/autograd/tape.h"
#include "runtime/base/attention_shape.h"

namespace moiety::ops {

struct Selection {
  Tensor keys;    // int32 [queries, width]. After a query's count, they repeat
  Tensor counts;  // int32 [queries]

  int64_t width() const { return keys.width(); }
};

// Takes a block of queries at a time, each with `rows` rows, and a copy of each one's keys.
class SelectedKeys {
 public:
  // It uses the first `size` columns of `keys`.
  SelectedKeys(const Selection& selection, const Tensor& keys, int64_t size, int64_t rows);

  // Calls body(block) for blocks of these queries. The other calls are about that block.
  void each_block(Range queries, const std::function<void(Range)>& body);

  // Fills `products` with each row of the `queries` times each key.
  void multiply(const Matrix& queries) const;
  // Fills the first `size` columns of `out` with the sums of the keys by their `weights`.
  void mix(const Matrix& out, int64_t size) const;
  // Adds to fp32 `sums` for each key the rows of the `queries`, by their `weights`.
  void add_to_keys(const Matrix& queries, const Tensor& sums) const;

  // An upper bound on what it holds.
  static int64_t bytes(int64_t width, int64_t size, int64_t rows, DType precision,
                       const Tiling& tiling);

  Tensor products;  // fp32 [block · rows, width]
  Tensor weights;   // the same, in the keys' type

 private:
  static int64_t most_queries(int64_t width, int64_t size, int64_t rows, const Tiling& tiling);
  Operand of_each_query(const Matrix& matrix, bool transposed = false) const {
    return {matrix, transposed, rows_ * matrix.stride};
  }
  Operand copies(bool transposed = false) const {
    return {copies_.matrix(), transposed, selection_.width() * copies_.width()};
  }

  const Selection& selection_;
  const Tensor& keys_;
  Stream& stream_ = keys_.device().compute();
  int64_t rows_, most_;
  Tensor copies_;
  Range block_;
};

}  // namespace moiety::ops
