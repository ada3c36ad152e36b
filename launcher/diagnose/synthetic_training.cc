#include "launcher/diagnose/synthetic_training.h"

#include <chrono>

#include "launcher/job/memory.h"
#include "launcher/train/shares.h"
#include "runtime/core/random.h"

namespace moiety {

SyntheticTraining::SyntheticTraining(config::Run run, const Backend& backend)
    : run_(std::move(run)),
      model_(run_, *backend.communicator, backend.precision),
      micro_batch_(choose_micro_batch(run_, model_, backend.memory_budget, true)),
      trainer_(run_, model_) {
  model_.world().together("setting the weights", [&] { trainer_.initialize_weights(); });
}

std::vector<Batch> SyntheticTraining::next_batches() const {
  const int64_t size = run_.train().global_batch();
  std::vector<int32_t> sample(run_.data().sequence_length() + 1);
  std::vector<Batch> batches;
  for (const Range part :
       micro_batches_of({steps_ * size, (steps_ + 1) * size}, model_.world(), micro_batch_)) {
    Batch& batch = batches.emplace_back();
    for (int64_t number = part.begin; number < part.end; ++number) {
      const uint64_t key = random_bits(run_.seed(), number);
      for (size_t i = 0; i < sample.size(); ++i) {
        sample[i] = static_cast<int32_t>(random_bits(key, i) % run_.model().vocabulary());
      }
      batch.append(sample);
    }
  }
  return batches;
}

StepReport SyntheticTraining::step() {
  const auto start = std::chrono::steady_clock::now();
  StepReport report = trainer_.compute_gradients(next_batches());
  trainer_.apply_gradients(++steps_, report);
  report.step_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return report;
}

// Six for each weight that multiplies a token, and causal attention's scores and their use.
double SyntheticTraining::flops_per_token() const {
  const config::Model& model = run_.model();
  int64_t weights = model.tie_embeddings() ? 0 : -int64_t{model.vocabulary()} * model.width();
  for (const Parameter& parameter : model_.store.all()) {
    if (parameter.shape.size() < 2) continue;
    weights +=
        element_count(parameter.shape) * (parameter.of_experts() ? model.router().top_k() : 1);
  }
  const int64_t scores =
      model.layers() * heads_of(model).query_width() * run_.data().sequence_length();
  return 6 * static_cast<double>(weights + scores);
}

Record SyntheticTraining::time(int steps) {
  constexpr int kWarmSteps = 2;
  for (int warm = 0; warm < kWarmSteps; ++warm) step();
  std::vector<StepReport> reports(steps);
  for (StepReport& report : reports) report = step();
  const auto median = [&](const std::function<double(const StepReport&)>& figure) {
    std::vector<double> values;
    for (const StepReport& report : reports) values.push_back(figure(report));
    return median_of(values);
  };
  const int ranks = model_.world().size();
  const double step_s = median(&StepReport::step_s);
  const double tokens_per_s = static_cast<double>(reports.back().tokens) / step_s;
  return {{"ranks", ranks},
          {"global_batch", run_.train().global_batch()},
          {"micro_batch", micro_batch_},
          {"step_s", step_s},
          {"tokens_per_s", tokens_per_s},
          {"flops_per_rank", tokens_per_s * flops_per_token() / ranks},
          {"exposed_comm_s",
           median([](const StepReport& report) { return report.communication.exposed_s; })},
          {"rank_load", median(&StepReport::rank_load)},
          {"loss", reports.back().loss}};
}

}  // namespace moiety
