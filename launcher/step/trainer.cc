#include "launcher/step/trainer.h"

#include <cmath>

#include "launcher/config/recipe.h"
#include "launcher/job/starting_weights.h"
#include "launcher/losses/contrastive.h"
#include "launcher/losses/step_totals.h"
#include "launcher/step/lr_schedule.h"

namespace moiety {
namespace {

ParameterStore& allocated_store(LocalModel& model) {
  model.allocate(true);
  return model.store;
}

}  // namespace

Trainer::Trainer(const config::Run& run, LocalModel& model)
    : run_(run),
      model_(model),
      groups_(run, model.store),
      weights_(run),
      optimizer_(allocated_store(model), model.group),
      rebalancer_(run.parallel().rebalance_every(), model, optimizer_) {}

std::vector<Slice> Trainer::weight_slices() const {
  std::vector<Slice> slices = model_.store.value_slices();
  for (Slice& master : optimizer_.slices(StatePart::kWeights)) {
    if (master.parameter->value.dtype() != DType::kF32) slices.push_back(std::move(master));
  }
  return slices;
}

void Trainer::initialize_weights() const { fill_starting_weights(run_, weight_slices()); }

void Trainer::begin_step(int64_t step) {
  if (groups_.is_entered(step)) return;
  model_.store.request(SIZE_MAX, SIZE_MAX);  // the last update of what now freezes must arrive
  groups_.enter(step, step - 1 - skipped_steps_);
  optimizer_.follow_freezing();
  model_.store.device().compute().synchronize();  // an urgent save waits for no stream
}

StepReport Trainer::compute_gradients(const std::vector<Batch>& micro_batches,
                                      const std::function<void()>& before_each) {
  return run_passes(micro_batches, weights_.current(), before_each);
}

void Trainer::compute_head_gradients(const std::vector<Batch>& micro_batches) {
  TermValues weights{};
  for (const Term head : {kLanguage, kClassifierTerm, kActionTerm}) {
    weights[head] = weights_.current()[head];
  }
  run_passes(micro_batches, weights, [] {});
}

StepReport Trainer::run_passes(const std::vector<Batch>& micro_batches, const TermValues& weights,
                               const std::function<void()>& before_each) {
  // Every loss is a mean over the whole step, so its divisor must be known first.
  StepTotals totals(run_, model_, count_step(micro_batches, model_.world()), weights);
  Stream& compute = model_.store.device().compute();
  GradientReducer& reducer = optimizer_.reducer();
  if (const LossTerm term = totals.objective().contrastive; term.total.defined()) {
    const Interval named(compute, "contrastive");
    add_contrastive_loss(model_, micro_batches, term);
  }
  for (const Batch& batch : micro_batches) {
    before_each();
    Tape tape;
    {
      const Interval named(compute, "forward");
      model_.decoder.add_losses(tape, batch, totals.objective());
    }
    totals.after_forward();
    const Interval named(compute, "backward");
    tape.backward([&](const Parameter& parameter) {
      // The gradient of an expert that has a home is not there yet.
      if (&batch == &micro_batches.back() && parameter.homes.empty())
        reducer.gradient_ready(parameter);
    });
    model_.group.offload().finish();
  }
  reducer.finish();
  optimizer_.add_squared_norms(totals.squared_norms(),
                               [&](const Parameter& each) { return groups_.norm_of(each); });
  return totals.reduce();
}

bool Trainer::apply_gradients(int64_t step, StepReport& report) {
  report.step = step;
  report.learning_rate = learning_rate_at(run_, step);
  if (!run_.train().stages().empty()) {
    report.extras.emplace_back("stage", stage_at(run_, step).index + 1);
  }
  groups_.add_norms_to(report);
  Stream& compute = model_.store.device().compute();
  // All ranks have the same bits of both, so they decide alike.
  const bool finite = std::isfinite(report.loss) && std::isfinite(report.grad_norm);
  if (finite) {
    const Interval named(compute, "optimizer");
    optimizer_.update(groups_.steps(step - skipped_steps_, report));
    weights_.adapt(report);
    model_.decoder.update_selection_bias(report.chosen);
    rebalancer_.after_step(report);
  } else {
    optimizer_.discard_gradients();
    ++skipped_steps_;
    report.extras.emplace_back("skipped", 1);
  }
  compute.synchronize();
  report.communication = model_.communicator.take_time();
  return finite;
}

void Trainer::save(checkpoint::RecipeState& state) const {
  groups_.save(state);
  weights_.save(state);
}

void Trainer::restore(const checkpoint::RecipeState& state, int64_t step) {
  groups_.restore(state, step);
  optimizer_.follow_freezing();
  weights_.restore(state);
}

}  // namespace moiety
