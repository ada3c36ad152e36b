#pragma once

#include "runtime/core/tensor.h"

namespace moiety {

// One update's settings, as torch.optim.AdamW takes them.
struct AdamWStep {
  int64_t number = 1;  // of this update, from 1
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // from clipping
};

// Tensors of one size. All are fp32 but `copy`, which may be undefined.
struct AdamWTensors {
  Tensor weights, gradients, means, variances, copy;
};

// Also writes the new weights to `copy` and clears the gradients.
void adamw_update(const AdamWTensors& tensors, const AdamWStep& step);

// The factor of torch.nn.utils.clip_grad_norm_. A limit of 0 means none.
double clipping_scale(double norm, double limit);

}  // namespace moiety
