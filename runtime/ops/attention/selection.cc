#include "runtime/ops/attention/selection.h"

#include "runtime/kernels/gather.h"
#include "runtime/ops/grouping.h"

namespace moiety::ops {

int64_t SelectedKeys::most_queries(int64_t width, int64_t size, int64_t rows,
                                   const Tiling& tiling) {
  const int64_t elements = tiling.small_tasks ? 1 << 20 : 1 << 27;
  return std::clamp<int64_t>(elements / (width * (size + 3 * rows)), 8,
                             larger(8, tiling.attention_queries));
}

int64_t SelectedKeys::bytes(int64_t width, int64_t size, int64_t rows, DType precision,
                            const Tiling& tiling) {
  constexpr int64_t kWordsToSort = 8;
  const int64_t words = rows + kWordsToSort + divide_up(size, kernels::kKeyBlock);
  return most_queries(width, size, rows, tiling) * width *
             (words * size_of(DType::kF32) + (size + rows) * size_of(precision)) +
         size * size_of(DType::kF32) + (1 << 16);
}

SelectedKeys::SelectedKeys(const Selection& selection, const Tensor& keys, int64_t size,
                           int64_t rows)
    : selection_(selection),
      keys_(keys),
      rows_(rows),
      most_(smaller(selection.keys.rows(),
                    most_queries(selection.width(), size, rows, keys.device().tiling()))),
      copies_(keys.like({most_ * selection.width(), size})) {
  products = Tensor(keys.device(), DType::kF32, {most_ * rows, selection.width()});
  weights = keys.like(products.shape());
}

void SelectedKeys::each_block(Range queries, const std::function<void(Range)>& body) {
  for (int64_t first = queries.begin; first < queries.end; first += most_) {
    block_ = {first, smaller(first + most_, queries.end)};
    stream_.launch(
        {block_.size() * selection_.width(), copies_.width(), keys_.dtype()},
        kernels::GatherRows{keys_.matrix(), copies_.matrix(),
                            selection_.keys.slice(block_).data<int32_t>(), 1, copies_.width()});
    body(block_);
  }
}

void SelectedKeys::multiply(const Matrix& queries) const {
  stream_.gemm({rows_, selection_.width(), copies_.width(), of_each_query(queries), copies(true),
                of_each_query(products.matrix()), false, block_.size(), "selected keys"});
}

void SelectedKeys::mix(const Matrix& out, int64_t size) const {
  stream_.gemm({rows_, size, selection_.width(), of_each_query(weights.matrix()), copies(),
                of_each_query(out), false, block_.size(), "selected keys"});
}

void SelectedKeys::add_to_keys(const Matrix& queries, const Tensor& sums) const {
  stream_.gemm({selection_.width(), copies_.width(), rows_, of_each_query(weights.matrix(), true),
                of_each_query(queries), copies(), false, block_.size(), "selected keys"});
  add_rows_by_key(sums, copies_.slice({0, block_.size() * selection_.width()}),
                  selection_.keys.slice(block_));
}

}  // namespace moiety::ops
