#pragma once

#include <map>

#include "launcher/metrics/step_report.h"
#include "parallel/sharding/sharded_optimizer.h"
#include "runtime/ops/attention/attention.h"

namespace moiety {

// QK-clip, from Kimi K2: after a step, a head whose largest logit was above the limit has its query
// and key weights scaled, so that it would have been at the limit. Heads that share a key share the
// factor.
class QkClip {
 public:
  QkClip(double limit, const ParameterStore& store);

  void begin_step() const { largest_.clear(); }
  // See ForwardHooks::on_attention.
  void measure(const Parameter& queries, const ops::Qkv& qkv, const std::vector<Span>& spans,
               const ops::AttentionOptions& options) const;
  // Straight after the update. All ranks call this together.
  void apply(const World& world, ShardedOptimizer& optimizer, StepReport& report) const;
  Tensor of_heads(const Parameter& queries) const { return largest_.slice(heads_.at(&queries)); }

 private:
  double limit_;
  const ParameterStore& store_;
  std::map<const Parameter*, Range> heads_;  // of each attention, in `largest_`
  Tensor largest_;                           // this rank's logit for each key head, or 0 if greater
};

}  // namespace moiety
