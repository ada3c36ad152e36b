#include "runtime/optim/adamw.h"

#include "runtime/math/arithmetic.h"

namespace moiety {

void AdamW::launch(const Update& update) const {
  const UpdateStep& step = update.step;
  const auto bias_correction = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(step.number));
  };
  const auto single = [](double value) { return static_cast<float>(value); };
  update.weights.device().compute().launch(
      ops::flat_grid(update.copy.defined() ? update.copy : update.weights),
      kernels::AdamW{.weights = update.weights.data<float>(),
                     .gradients = update.gradients.data<float>(),
                     .exp_avg = update.state.at(0).data<float>(),
                     .exp_avg_sq = update.state.at(1).data<float>(),
                     .copy = ops::flat_matrix(update.copy),
                     .count = update.weights.size(),
                     .clip = single(step.gradient_scale),
                     .decay = single(1 - step.learning_rate * step.weight_decay),
                     .mean_rate = single(1 - beta1_),
                     .variance_rate = single(1 - beta2_),
                     .step_size = single(step.learning_rate / bias_correction(beta1_)),
                     .variance_correction = single(1 / std::sqrt(bias_correction(beta2_))),
                     .epsilon = single(epsilon_)});
}

}  // namespace moiety
