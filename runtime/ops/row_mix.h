// Rows that are weighted sums of other rows. Pooling, interleaving and the windows of a convolution
// are all this.
#pragma once

#include <span>

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// A sparse matrix on the host, built a row at a time.
class RowMix {
 public:
  // A row of zeros, if `sources` is empty.
  void add_mean(Range sources) { add_mean(std::span(&sources, 1)); }
  void add_mean(std::span<const Range> sources);
  void add_copies(Range sources);

  int64_t rows() const { return std::ssize(starts_) - 1; }
  RowMix transposed(int64_t source_rows) const;
  Tensor apply(const Tensor& x) const;

 private:
  std::vector<int32_t> starts_{0};
  std::vector<int32_t> sources_;
  std::vector<float> weights_;
};

// Each `abreast` rows of the mix lie side by side in one row of the result.
Var mix_rows(Tape& tape, const Var& x, RowMix mix, int64_t abreast = 1);

}  // namespace moiety::ops
