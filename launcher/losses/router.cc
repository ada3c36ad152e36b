#include <numeric>

#include "launcher/losses/loss.h"
#include "model/config/architecture.h"
#include "model/config/expert_sets.h"
#include "runtime/ops/diversity.h"
#include "runtime/ops/router_losses.h"

namespace moiety {
namespace {

// The auxiliary losses of the MoE layers. Each is a mean over sequences and layers.
class RouterLoss final : public Loss {
 public:
  RouterLoss(const config::Model& model, const config::Loss& loss)
      : Loss({{"balance_loss", loss.balance()},
              {"importance_loss", loss.importance()},
              {"diversity_loss", loss.diversity()},
              {"router_diversity_loss", loss.router_diversity()},
              {"z_loss", loss.z()}}),
        model_(model),
        layers_(moe_layer_count(model)),
        scope_(loss.balance_scope()) {}

  double count(const Batch& batch) const override {
    return real(std::ssize(batch.lengths) * layers_);
  }
  // One op gives the other three, whatever their weights.
  bool is_computed(size_t term, double weight, double /*count*/) const override {
    return weight != 0 || (term != kDiversity && term != kRouterDiversity);
  }

  void begin_step(const LocalModel& model, const std::vector<Batch>& /*micro_batches*/,
                  double tokens) override {
    by_sequence_ = {totals[kBalance], totals[kImportance], totals[kZ]};
    if (scope_ == config::Loss::SEQUENCE || layers_ == 0) return;
    const auto zeros = [&](DType dtype) {
      return Tensor::zeros(model.store.device(), dtype, {layers_, router_outputs(model_)});
    };
    pooled_ = {zeros(DType::kF64), zeros(DType::kF64), zeros(DType::kF32)};
    by_sequence_.balance = {.total = zeros(DType::kF64).elements({0, 1}), .weight = 0};
    world_ = scope_ == config::Loss::GLOBAL_BATCH ? &model.stage_world() : &model.world();
    per_token_ = 1 / std::max(1.0, tokens * real(layers_));
  }

  void on_routing(Tape& tape, const Pass& pass, const Routed& routed) override {
    ops::router_losses(tape, routed.routing, pass.sequences, by_sequence_, tape.remember([&] {
      return pooled_.slice({routed.layer, routed.layer + 1});
    }));
    LossTerm term = totals[kRouterDiversity];
    term.scale *=
        real(pass.sequences.count()) * pass.sequences.share();  // it is the same for every sequence
    if (term.weight != 0) ops::row_diversity(tape, routed.weight, term);
  }

  LossTerm diversity_term(int /*layer*/) override { return totals[kDiversity]; }

  // The balance loss over a wider scope. Each token counts alike, and meets the load of its
  // micro-batch, or of all ranks' micro-batches so far, which is known only now.
  void after_forward() override {
    if (world_ == nullptr) return;
    std::vector<double> counts = pooled_.counts.to_host<double>();
    const std::vector<double> shares = pooled_.shares.to_host<double>();
    pooled_.shares.clear();
    if (scope_ == config::Loss::GLOBAL_BATCH) {
      world_->sum(counts, "the sum of the experts' load");
    } else {
      pooled_.counts.clear();
    }
    std::vector<float> gradient(counts.size());
    for (int64_t row = 0; row < std::ssize(counts); row += pooled_.counts.width()) {
      for (const Range set : expert_sets(model_)) {
        const double choices =
            std::reduce(counts.begin() + row + set.begin, counts.begin() + row + set.end);
        for (int64_t at = row + set.begin; at < row + set.end && choices > 0; ++at) {
          const double slope = real(set.size()) * counts[at] / choices * per_token_;
          wide_loss_ += slope * shares[at];
          gradient[at] = static_cast<float>(terms[kBalance].weight * slope);
        }
      }
    }
    Stream& stream = pooled_.gradient.device().compute();
    stream.upload(pooled_.gradient.raw(), gradient.data(), pooled_.gradient.bytes());
    stream.upload(totals[kBalance].total.raw(), &wide_loss_, sizeof wide_loss_);
    pooled_.gradient =
        pooled_.gradient.like();  // in a pipeline, the next forward pass may come first
  }

 private:
  enum : uint8_t { kBalance, kImportance, kDiversity, kRouterDiversity, kZ };

  const config::Model& model_;
  int64_t layers_;
  config::Loss::Scope scope_;
  ops::RouterLossTerms by_sequence_;
  // Only for a wider scope.
  ops::PooledBalance pooled_;
  const World* world_ = nullptr;
  double per_token_ = 0;
  double wide_loss_ = 0;
};

}  // namespace

std::unique_ptr<Loss> router_loss(const config::Run& run) {
  return std::make_unique<RouterLoss>(run.model(), run.loss());
}

}  // namespace moiety
