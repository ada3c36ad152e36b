#include "runtime/ops/row_mix.h"

#include <numeric>

#include "runtime/kernels/gather.h"

namespace moiety::ops {

void RowMix::add_mean(std::span<const Range> sources) {
  for (const Range run : sources) {
    for (int64_t row = run.begin; row < run.end; ++row) {
      sources_.push_back(static_cast<int32_t>(row));
    }
  }
  const int64_t count = larger(1, std::ssize(sources_) - starts_.back());
  weights_.resize(sources_.size(), 1.0F / static_cast<float>(count));
  starts_.push_back(static_cast<int32_t>(sources_.size()));
}

void RowMix::add_copies(Range sources) {
  for (int64_t row = sources.begin; row < sources.end; ++row) add_mean(Range{row, row + 1});
}

RowMix RowMix::transposed(int64_t source_rows) const {
  RowMix result = *this;
  result.starts_.assign(source_rows + 1, 0);
  for (const int32_t source : sources_) ++result.starts_[source + 1];
  std::partial_sum(result.starts_.begin(), result.starts_.end(), result.starts_.begin());
  std::vector<int32_t> next = result.starts_;
  for (int32_t row = 0; row < rows(); ++row) {
    for (int32_t term = starts_[row]; term < starts_[row + 1]; ++term) {
      const int32_t place = next[sources_[term]]++;
      result.sources_[place] = row;
      result.weights_[place] = weights_[term];
    }
  }
  return result;
}

Tensor RowMix::apply(const Tensor& x) const {
  require(std::ssize(sources_) < INT32_MAX, "mix_rows: too many terms for 32-bit indices");
  Device& device = x.device();
  const Tensor starts = Tensor::from_host(device, starts_);
  const Tensor sources = Tensor::from_host(device, sources_);
  const Tensor weights = Tensor::from_host(device, weights_);
  Tensor out = x.like({rows(), x.width()});
  device.compute().launch(
      out.grid(), kernels::MixRows{x.matrix(), out.matrix(), starts.data<int32_t>(),
                                   sources.data<int32_t>(), weights.data<float>(), x.width()});
  return out;
}

Var mix_rows(Tape& tape, const Var& x, RowMix mix, int64_t abreast) {
  const int64_t width = x.value.width();
  Var out(mix.apply(x.value).reshaped({mix.rows() / abreast, abreast * width}));
  tape.record({x}, {out},
              [terms = std::move(mix), rows = x.value.rows(), width, dx = x.grad, dout = out.grad] {
                dx->add(terms.transposed(rows).apply(dout->take().reshaped({terms.rows(), width})));
              });
  return out;
}

}  // namespace moiety::ops
