#include "launcher/step/qk_clip.h"

#include <algorithm>

#include "model/nn/cost.h"
#include "runtime/ops/attention/largest_logits.h"

namespace moiety {

QkClip::QkClip(double limit, const ParameterStore& store) : limit_(limit), store_(store) {
  int64_t heads = 0;
  for (const Parameter& parameter : store.all()) {
    for (const LogitRows& rows : parameter.logit_rows) {
      if (heads_.try_emplace(rows.site, Range{heads, heads + rows.runs.count}).second)
        heads += rows.runs.count;
    }
  }
  largest_ = Tensor::zeros(store.device(), DType::kF32, {heads});
}

void QkClip::measure(const Parameter& queries, const ops::Qkv& qkv, const std::vector<Span>& spans,
                     const ops::AttentionOptions& options) const {
  const int64_t first = heads_.at(&queries).begin + options.first_key_head;
  ops::raise_to_largest_logits(largest_.slice({first, first + qkv.k.columns.count}), qkv, spans,
                               options);
}

void QkClip::apply(const World& world, ShardedOptimizer& optimizer, StepReport& report) const {
  if (heads_.empty()) return;  // all layers are recurrent
  std::vector<float> largest = largest_.to_host<float>();
  world.maximum(largest, "the largest attention logits");
  report.extras.emplace_back("largest_logit", std::ranges::max(largest));
  report.extras.emplace_back(
      "heads_over_limit",
      real(std::ranges::count_if(largest, [&](float logit) { return logit > limit_; })));
  for (const Parameter& parameter : store_.all()) {
    for (const auto& [site, runs, power] : parameter.logit_rows) {
      const int64_t columns = parameter.size() / parameter.shape[0];
      for (int64_t head = 0; head < runs.count; ++head) {
        const double logit = largest[heads_.at(site).begin + head];
        if (logit <= limit_) continue;
        const int64_t first = runs.start_of(head) * columns;
        optimizer.scale_weights(parameter, {first, first + runs.size * columns},
                                static_cast<float>(std::pow(limit_ / logit, power)));
      }
    }
  }
}

}  // namespace moiety
