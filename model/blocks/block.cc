#include "model/blocks/block.h"

namespace moiety {

Sublayer::Sublayer(const SublayerSpec& spec, int layer, const Scope& scope)
    : spec_(spec), dropout_site_(2 * layer + spec.dropout_site) {
  if (spec.norms_input) norm_.emplace(spec.norm, spec.norm_prefix + "norm", scope);
  if (spec.placement == config::Norm::SANDWICH) {
    output_norm_ =
        spec.shares_norm ? norm_ : Norm(spec.norm, spec.norm_prefix + "output_norm", scope);
  }
  std::visit(
      [&]<class Spec>(const Spec& own) {
        module_ = std::make_unique<typename Spec::Built>(own, scope.within(spec.scope).hidden());
      },
      spec.module);
  if (spec.layer_scale)
    layer_scale_ = &scope.ones(spec.norm_prefix + "layer_scale", spec.norm.width);
  if (!spec.scales_stream) return;
  scale_ = &scope.ones("scale", 1);
  scale_->trained = false;
}

void Sublayer::forward(Tape& tape, const Pass& pass, ResidualStream& hidden) const {
  const bool post_norm = spec_.placement == config::Norm::POST;
  const bool pre_norm = !post_norm && norm_;
  if (!pre_norm) hidden = ResidualStream(hidden.total(tape));
  const Var x = pre_norm ? norm_->forward(tape, pass, hidden.read()) : hidden.read().sum;
  hidden.add(module_->forward(tape, pass, x), [this, post_norm, &tape, &pass](
                                                  ops::Residual& residual, Var y) {
    if (output_norm_) y = output_norm_->forward(tape, pass, y);
    if (layer_scale_ != nullptr) y = ops::scale_columns(tape, y, *layer_scale_);
    if (spec_.dropout > 0 && pass.dropout_keys.defined())
      y = ops::dropout(tape, y, spec_.dropout, pass.dropout_keys, dropout_site_);
    residual.branch = ops::scale(tape, y, spec_.output_scale);
    if (post_norm) residual = {norm_->forward(tape, pass, residual)};
    if (scale_ == nullptr) return;
    residual = {ops::scale(
        tape, post_norm ? residual.sum : ops::add(tape, residual.sum, residual.branch), *scale_)};
  });
}

Cost Sublayer::cost(const Workload& work) const {
  Cost cost = module_->cost(work);
  // The first norm's input and output, and the second's input.
  cost.saved += work.if_backward(work.tokens() * (output_norm_ || layer_scale_ != nullptr ? 3 : 2) *
                                 work.bytes(spec_.norm.width));
  cost.saved_for_inputs += work.tokens() * work.bytes(spec_.norm.width);
  // The norm reads or writes four rows in each pass, and the module's outer GEMMs five in both.
  cost.traffic += work.tokens() * 13 * real(spec_.norm.width);
  return cost;
}

Block::Block(BlockSpec spec, int layer, const Scope& scope)
    : spec_(std::move(spec)), name_(scope.name()), unit_(scope.unit()) {
  for (const SublayerSpec& each : spec_.sublayers) sublayers_.emplace_back(each, layer, scope);
}

void Block::insert(int place, const SublayerSpec& spec, const Scope& scope) {
  spec_.sublayers.insert(spec_.sublayers.begin() + place, spec);
  sublayers_.emplace(sublayers_.begin() + place, spec, 0, scope);
}

void Block::forward(Tape& tape, const Pass& pass, ResidualStream& hidden) const {
  for (const Sublayer& sublayer : sublayers_) sublayer.forward(tape, pass, hidden);
  if (spec_.shows_output)
    pass.hooks->on_activations(name_, [&] { return hidden.total(tape).value; }, pass.modalities);
}

Cost Block::cost(const Workload& work) const {
  Cost cost;
  for (const Sublayer& sublayer : sublayers_) {
    const Cost own = sublayer.cost(work);
    // With no all-to-all to run under, deferred weight gradients outlast the sublayers before.
    if (work.halves() > 1 && own.in_flight == 0) cost.scratch += own.saved;
    cost.then(own);
  }
  return cost.checkpointed(work, spec_.sublayers.front().norm.width);
}

std::vector<Cost> costs_so_far(const std::deque<Block>& blocks, const Workload& work, Range units) {
  std::vector<std::pair<const BlockSpec*, Cost>> known;
  std::vector<Cost> totals(1);
  for (const Block& block : blocks) {
    if (block.unit() < units.begin || block.unit() >= units.end) continue;
    const auto equal =
        std::ranges::find_if(known, [&](const auto& each) { return *each.first == block.spec(); });
    totals.emplace_back(totals.back())
        .then(equal != known.end() ? equal->second
                                   : known.emplace_back(&block.spec(), block.cost(work)).second);
  }
  return totals;
}

}  // namespace moiety
