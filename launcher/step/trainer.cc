#include "launcher/step/trainer.h"

#include "launcher/config/optimizer.h"
#include "launcher/config/recipe.h"
#include "launcher/job/starting_weights.h"
#include "launcher/step/lr_schedule.h"
#include "launcher/step/objective.h"
#include "parallel/pipeline/pipeline.h"

namespace moiety {

Trainer::Trainer(const config::Run& run, LocalModel& model)
    : run_(run),
      model_(model),
      groups_(run, model.store),
      weights_(run),
      rule_(make_optimizer(run.optimizer())),
      optimizer_(model.group, *rule_),
      rebalancer_(run.parallel().rebalance_every(), model, optimizer_) {
  if (run.optimizer().qk_clip() > 0) clip_.emplace(run.optimizer().qk_clip(), model.store);
}

StepReport Trainer::compute_gradients(Losses losses, const std::vector<Batch>& micro_batches,
                                      const std::function<void()>& before_each) {
  timer_.emplace(model_.communicator);
  if (clip_) clip_->begin_step();
  Objective objective(std::move(losses), model_, micro_batches, groups_.norms(),
                      clip_ ? &*clip_ : nullptr);
  const int64_t count = std::ssize(micro_batches);
  const bool always_communicates = model_.group.always_communicates();
  const auto forward = [&](Tape& tape, int64_t index, int chunk, const std::vector<Var>& inputs) {
    model_.communicator.expect_traffic(always_communicates || index == 0 || index + 1 == count);
    return objective.forward(tape, micro_batches[index], chunk, inputs);
  };
  run_pipeline(
      model_.communicator, model_.group.layout(), model_.group.options(),
      {count,
       [&](int64_t index) { return model_.new_boundary(model_.parts_of(micro_batches[index])); },
       before_each, forward, optimizer_.begin_reduction()});
  model_.communicator.expect_traffic(always_communicates);
  optimizer_.add_squared_norms(objective.squared_norms(),
                               [&](const Parameter& each) { return groups_.norm_of(each); });
  return objective.report();
}

bool Trainer::apply_gradients(int64_t step, StepReport& report) {
  report.step = step;
  report.learning_rate = learning_rate_at(run_, step);
  if (!run_.train().stages().empty())
    report.extras.emplace_back("stage", stage_at(run_, step).index + 1);
  groups_.add_norms_to(report);
  // All ranks have the same bits of both, so they decide alike.
  const bool finite = std::isfinite(report.loss) && std::isfinite(report.grad_norm);
  if (finite) {
    const Interval named(model_.store.device().compute(), "optimizer");
    optimizer_.update(groups_.steps(step - skipped_steps_, report));
    if (clip_) clip_->apply(model_.world(), optimizer_, report);
    weights_.adapt(report);
    model_.decoder.update_selection_bias(report.chosen);
    rebalancer_.after_step(report);
  } else {
    optimizer_.discard_gradients();
    ++skipped_steps_;
    report.extras.emplace_back("skipped", 1);
  }
  model_.store.device().compute().synchronize();
  if (timer_) report.communication = timer_->time();
  timer_.reset();
  return finite;
}

void Trainer::begin_step(int64_t step) {
  if (groups_.is_entered(step)) return;
  optimizer_.freeze(groups_.enter(step, step - 1 - skipped_steps_));
  model_.store.device().compute().synchronize();  // an urgent save waits for no stream
}

std::vector<Slice> Trainer::weight_slices() const {
  std::vector<Slice> slices = model_.store.value_slices();
  for (Slice& master : optimizer_.slices(kWeights)) {
    if (master.parameter->dtype() != DType::kF32) slices.push_back(std::move(master));
  }
  return slices;
}

void Trainer::initialize_weights() const { fill_starting_weights(run_, weight_slices()); }

void Trainer::load_weights(const std::filesystem::path& checkpoint) const {
  fill_weights(run_, checkpoint, model_.store, weight_slices());
}

void Trainer::save(checkpoint::RecipeState& state) const {
  groups_.save(state);
  weights_.save(state);
}

void Trainer::restore(const checkpoint::RecipeState& state, int64_t step) {
  optimizer_.freeze(groups_.restore(state, step));
  weights_.restore(state);
}

}  // namespace moiety
