#pragma once

#include "launcher/job/local_model.h"
#include "runtime/ops/router_losses.h"

namespace moiety {

// The balance loss of one step, over micro-batches or over the global batch. Each token counts
// alike, and meets the load of its micro-batch, or of all ranks' micro-batches so far.
class WideBalance {
 public:
  // `tokens` is the whole step's count.
  WideBalance(const config::Run& run, const LocalModel& model, double tokens, double weight);

  const ops::PooledBalance& tensors() const { return tensors_; }
  // Between each micro-batch's forward and backward. All ranks call this together.
  void set_gradient();
  // This rank's part, unweighted.
  double loss() const { return loss_; }

 private:
  const World& world_;
  bool is_global_;
  std::vector<Range> sets_;
  double per_token_;
  double weight_;
  ops::PooledBalance tensors_;
  double loss_ = 0;
};

}  // namespace moiety
