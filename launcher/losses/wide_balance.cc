#include "launcher/losses/wide_balance.h"

#include <numeric>

#include "model/config/expert_sets.h"

namespace moiety {

WideBalance::WideBalance(const config::Run& run, const LocalModel& model, double tokens,
                         double weight)
    : world_(model.world()),
      is_global_(run.loss().balance_scope() == config::Loss::GLOBAL_BATCH),
      sets_(expert_sets(run.model())),
      per_token_(1 / std::max(1.0, tokens * moe_layer_count(run.model()))),
      weight_(weight) {
  const auto zeros = [&](DType dtype) {
    return Tensor::zeros(model.store.device(), dtype,
                         {moe_layer_count(run.model()), run.model().experts().count()});
  };
  tensors_ = {zeros(DType::kF64), zeros(DType::kF64), zeros(DType::kF32)};
}

void WideBalance::set_gradient() {
  std::vector<double> counts = tensors_.counts.to_host<double>();
  const std::vector<double> shares = tensors_.shares.to_host<double>();
  tensors_.shares.clear();
  is_global_ ? world_.sum(counts, "the sum of the experts' load") : tensors_.counts.clear();

  std::vector<float> gradient(counts.size());
  for (int64_t row = 0; row < std::ssize(counts); row += tensors_.counts.width()) {
    for (const Range set : sets_) {
      const double choices =
          std::reduce(counts.begin() + row + set.begin, counts.begin() + row + set.end);
      for (int64_t at = row + set.begin; at < row + set.end && choices > 0; ++at) {
        const double slope = static_cast<double>(set.size()) * counts[at] / choices * per_token_;
        loss_ += slope * shares[at];
        gradient[at] = static_cast<float>(weight_ * slope);
      }
    }
  }
  const Tensor& target = tensors_.gradient;
  target.device().compute().upload(target.raw(), gradient.data(), target.bytes());
}

}  // namespace moiety
