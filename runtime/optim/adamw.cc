#include "runtime/optim/adamw.h"

#include <cmath>

#include "runtime/kernels/update.h"
#include "runtime/math/arithmetic.h"

namespace moiety {

void adamw_update(const AdamWTensors& tensors, const AdamWStep& step) {
  const auto corrected = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(step.number));
  };
  const auto single = [](double value) { return static_cast<float>(value); };
  tensors.weights.device().compute().launch(
      ops::flat_grid(tensors.copy.defined() ? tensors.copy : tensors.weights),
      kernels::AdamW{.weights = tensors.weights.data<float>(),
                     .gradients = tensors.gradients.data<float>(),
                     .means = tensors.means.data<float>(),
                     .variances = tensors.variances.data<float>(),
                     .copy = ops::flat_matrix(tensors.copy),
                     .count = tensors.weights.size(),
                     .clip = single(step.gradient_scale),
                     .decay = single(1 - step.learning_rate * step.weight_decay),
                     .mean_rate = single(1 - step.beta1),
                     .variance_rate = single(1 - step.beta2),
                     .step_size = single(step.learning_rate / corrected(step.beta1)),
                     .variance_correction = single(1 / std::sqrt(corrected(step.beta2))),
                     .epsilon = single(step.epsilon)});
}

double clipping_scale(double norm, double limit) {
  return limit == 0 ? 1 : std::fmin(1, limit / (norm + 1e-6));
}

}  // namespace moiety
