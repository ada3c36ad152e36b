#include "launcher/step/objective.h"

#include <numeric>

namespace moiety {

std::vector<double> count_step(const Losses& losses, const std::vector<Batch>& micro_batches,
                               const LocalModel& model) {
  std::vector<double> counts(losses.size() + 1);
  for (const Batch& batch : micro_batches) {
    if (!model.replica().leads) break;
    for (size_t index = 0; index < losses.size(); ++index)
      counts[index] += losses[index]->count(batch);
    counts.back() += real(std::ssize(batch.tokens));
  }
  model.world().sum(counts, "the count of a step's tokens");
  return counts;
}

Objective::Objective(Losses losses, const LocalModel& model,
                     const std::vector<Batch>& micro_batches, int64_t norms, QkClip* clip)
    : model_(model), clip_(clip), squared_norms_(sums_.reserve(norms)) {
  // Every loss is a mean over the whole step, so its divisor must be known first.
  const std::vector<double> counts = count_step(losses, micro_batches, model);
  tokens_ = counts.back();
  std::vector<Range> totals;
  for (const auto& loss : losses) totals.push_back(sums_.reserve(std::ssize(loss->terms)));
  for (size_t index = 0; index < losses.size(); ++index) {
    Loss& loss = *losses[index];
    const size_t before = computed_.size();
    for (int64_t which = 0; which < totals[index].size(); ++which) {
      const Term& term = loss.terms[which];
      const Range total = totals[index].part(which, totals[index].size());
      loss.totals.push_back({sums_.on_device(total), 1 / std::max(1.0, counts[index]),
                             static_cast<float>(term.weight), static_cast<float>(term.smoothing)});
      if (loss.is_computed(which, term.weight, counts[index]))
        computed_.push_back({term, total, counts[index]});
    }
    if (computed_.size() > before) losses_.push_back(std::move(losses[index]));
  }
  for (const auto& loss : losses_) loss->begin_step(model, micro_batches, tokens_);
}

void Objective::on_routing(Tape& tape, const Pass& pass, const Routed& routed) {
  load_.on_routing(tape, pass, routed);
  for (const auto& loss : losses_) loss->on_routing(tape, pass, routed);
}

LossTerm Objective::diversity_term(int layer) {
  for (const auto& loss : losses_) {
    if (LossTerm term = loss->diversity_term(layer); term.weight != 0) return term;
  }
  return ForwardHooks::diversity_term(layer);
}

LossTerm Objective::indexer_term() {
  for (const auto& loss : losses_) {
    if (LossTerm term = loss->indexer_term(); term.weight != 0) return term;
  }
  return ForwardHooks::indexer_term();
}

void Objective::add_losses(const Output& output) {
  const auto is_apart = [&](const auto& loss) {
    return model_.context_group && loss->reads_whole_sequences();
  };
  for (const auto& loss : losses_) {
    if (!is_apart(loss)) loss->add(output);
  }
  if (std::ranges::none_of(losses_, is_apart)) return;
  const Pass pass{.store = &model_.store,
                  .batch = std::make_shared<Batch>(model_.own_sequences(*output.pass.batch))};
  const Var states = model_.states_of_sequences(output.tape, output.pass, output.states);
  const Output whole{output.tape, pass, output.head, states};
  for (const auto& loss : losses_) {
    if (is_apart(loss)) loss->add(whole);
  }
}

std::vector<Var> Objective::forward(Tape& tape, const Batch& batch, int chunk,
                                    const std::vector<Var>& inputs) {
  if (chunk + 1 == model_.axes().chunks()) {
    for (const auto& loss : losses_) loss->before_forward(model_, batch);
  }
  const Head& head = model_.decoder.head();
  std::vector<Var> outputs = model_.forward_in_training(
      tape, batch, chunk, inputs, *this,
      [&](const Pass& pass, const Var& states) { add_losses({tape, pass, head, states}); },
      [&](const Pass& pass, const Var& states, int depth) {
        for (const auto& loss : losses_) loss->add_ahead({tape, pass, head, states}, depth);
      });
  for (const auto& loss : losses_) loss->after_forward();
  return outputs;
}

StepReport Objective::report() {
  sums_.download();
  load_.add_own_rows();
  sums_[peak_memory_][model_.world().rank()] =
      real(model_.store.device().pool().peak_bytes_in_use());
  sums_.all_reduce(model_.world());

  StepReport report;
  report.tokens = std::llround(tokens_);
  for (const auto& [term, total, count] : computed_) {
    report.terms.emplace_back(term.key, sums_[total][0]);
    if (term.weight == 0) continue;
    report.loss += term.weight * sums_[total][0];
    if (term.task != nullptr && count > 0) report.has_targets = true;
  }
  report.squared_norms.assign(sums_[squared_norms_].begin(), sums_[squared_norms_].end());
  report.grad_norm =
      std::sqrt(std::reduce(report.squared_norms.begin(), report.squared_norms.end()));
  report.extras.emplace_back("peak_memory_bytes", std::ranges::max(sums_[peak_memory_]));
  load_.report(report);
  return report;
}

}  // namespace moiety
