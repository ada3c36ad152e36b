#include "launcher/train/trainer.h"

#include <cmath>

#include "launcher/job/starting_weights.h"
#include "launcher/train/schedule.h"
#include "launcher/train/step_totals.h"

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

StepReport Trainer::compute_gradients(const std::vector<Batch>& micro_batches) {
  // Every loss is a mean over the whole step, so its divisor must be known first.
  std::array<double, 3> counts{};
  auto& [tokens, targets, sequences] = counts;
  for (const Batch& batch : micro_batches) {
    tokens += static_cast<double>(batch.tokens.size());
    targets += static_cast<double>(batch.target_count());
    sequences += static_cast<double>(batch.lengths.size());
  }
  model_.world().sum(counts, "the count of a step's tokens");

  const StepTotals totals(run_, model_, targets, sequences);
  const RouterObjective objective = totals.router_objective();
  Stream& compute = model_.store.device().compute();
  GradientReducer& reducer = optimizer_.reducer();
  for (const Batch& batch : micro_batches) {
    Tape tape;
    {
      const Interval named(compute, "forward");
      model_.decoder.add_losses(tape, batch,
                                {.language = totals.language(), .routers = &objective});
    }
    const Interval named(compute, "backward");
    tape.backward([&](const Parameter& parameter) {
      // The gradient of an expert that has a home is not there yet.
      if (&batch == &micro_batches.back() && parameter.homes.empty())
        reducer.gradient_ready(parameter);
    });
    model_.group.residency().finish();
  }
  reducer.finish();
  optimizer_.add_squared_norm(totals.squared_norm());
  StepReport report = totals.reduce();
  report.tokens = static_cast<int64_t>(tokens);
  return report;
}

bool Trainer::apply_gradients(int64_t step, StepReport& report) {
  const config::Optimizer& settings = run_.optimizer();
  report.step = step;
  report.learning_rate = learning_rate_at(settings, step);
  Stream& compute = model_.store.device().compute();
  // All ranks have the same bits of both, so they decide alike.
  const bool finite = std::isfinite(report.loss) && std::isfinite(report.grad_norm);
  if (finite) {
    const Interval named(compute, "optimizer");
    optimizer_.update({step - skipped_steps_, report.learning_rate, settings.beta1(),
                       settings.beta2(), settings.epsilon(), settings.weight_decay(),
                       clipping_scale(report.grad_norm, settings.clip_norm())});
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

}  // namespace moiety
