#include "launcher/config/preferences.h"
#include "launcher/losses/loss.h"
#include "runtime/kernels/team.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/row_mix.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

// The cross-entropy of the next token and, with a teacher, the divergence from its distribution.
// Under DPO it only validates, on sources that have no pairs.
class LanguageLoss final : public Loss {
 public:
  explicit LanguageLoss(const config::Run& run)
      : Loss(
            {{"lm_loss", run.loss().tasks().language(), "language", run.loss().label_smoothing()}}),
        under_dpo_(uses_dpo(run)),
        temperature_(static_cast<float>(run.loss().distill().temperature())) {
    if (has_teacher(run))
      terms.push_back({"distill_loss", run.loss().distill().weight(), "distill"});
  }

  double count(const Batch& batch) const override { return real(batch.target_count()); }
  bool is_computed(size_t /*term*/, double /*weight*/, double /*count*/) const override {
    return !under_dpo_;
  }

  // The teacher goes first, so that its activations never lie beside the student's.
  void before_forward(const LocalModel& model, const Batch& batch) override {
    if (!distills()) return;
    const LocalModel& teacher = *model.teacher;
    const Interval named(teacher.store.device().compute(), "teacher");
    Tape tape(false);
    // Ranks that share the rows divide each half by itself.
    std::vector<Var> states;
    for (Batch& part : model.context_group ? model.parts_of(batch) : std::vector{batch})
      states.push_back(teacher.states_of_rows(tape, teacher.pass_over(std::move(part))));
    taught_ = lesson_of(
        teacher, states.size() > 1 ? ops::join_rows(tape, states).value : states.front().value,
        totals[1]);
  }

  // The first half's head hides the second's last combine going forward, and its reverse going
  // backward.
  void add(const Output& output) override {
    const bool is_last = output.pass.is_last_half;
    ops::Distillation taught = is_last ? std::exchange(taught_, {}) : taught_;
    if (distills()) {
      const int64_t rows = output.states.value.rows();
      const int64_t first = is_last ? taught.inputs.rows() - rows : 0;
      taught.inputs = taught.inputs.slice({first, first + rows});
    }
    add_cross_entropy(totals[0], output.tape, output.head, *output.pass.batch,
                      output.pass.own_rows(), output.states, !is_last, std::move(taught));
  }

  std::vector<Figure> figures() const override {
    std::vector<Figure> all{{"loss"}, {"accuracy"}};
    if (distills()) all.push_back({"distill_loss"});
    return all;
  }

  void before_validating(const LocalModel& model, const Batch& batch) override {
    if (distills()) teachers_states_ = model.teacher->states(batch);
  }

  void validate(const LocalModel& model, const Batch& batch, const Tensor& states,
                std::span<Figure> figures) override {
    if (under_dpo_ && batch.has_pairs) return;
    const Head& head = model.decoder.head();
    const Tensor sums = Tensor::zeros(states.device(), DType::kF64, {2});
    Tape tape(false);
    add_cross_entropy(
        {sums.slice({0, 1})}, tape, head, batch, {0, states.rows()}, Var(states), false,
        distills()
            ? lesson_of(*model.teacher, std::exchange(teachers_states_, {}), {sums.slice({1, 2})})
            : ops::Distillation());
    const std::vector<double> found = sums.to_host<double>();
    figures[0].add(found[0], count(batch));
    if (distills()) figures[2].add(found[1], count(batch));

    std::vector<int32_t> rows;
    std::vector<size_t> ends;
    for (const Range answer : batch.answers) {
      for (int64_t row = answer.begin; row < answer.end; ++row) {
        if (batch.targets[row] != kernels::kNone) rows.push_back(static_cast<int32_t>(row));
      }
      ends.push_back(rows.size());
    }
    const std::vector<int32_t> guesses = head.likeliest_tokens(states, rows);
    size_t next = 0;
    for (const size_t end : ends) {
      while (next < end && guesses[next] == batch.targets[rows[next]]) ++next;
      figures[1].add(std::exchange(next, end) == end ? 1 : 0);
    }
  }

 private:
  bool distills() const { return terms.size() > 1; }

  ops::Distillation lesson_of(const LocalModel& teacher, const Tensor& states,
                              const LossTerm& term) const {
    const Head& head = teacher.decoder.head();
    Tape tape(false);
    return {&head.language_weight(), head.language_inputs(tape, Var(states)).value, temperature_,
            term, head.language().cap};
  }

  bool under_dpo_;
  float temperature_;
  ops::Distillation taught_;  // for the micro-batch under way
  Tensor teachers_states_;    // the same in validation
};

}  // namespace

void add_cross_entropy(const LossTerm& term, Tape& tape, const Head& head, const Batch& batch,
                       Range rows, Var states, bool hides_all_to_all, ops::Distillation teacher) {
  std::vector<int32_t> targets;
  std::vector<float> weights;
  // Prompts and media need no logits. Gathering the other rows pays unless they are nearly all.
  const bool gathers = 16 * std::count(batch.targets.begin() + rows.begin,
                                       batch.targets.begin() + rows.end, kernels::kNone) >
                       rows.size();
  ops::RowMix scored;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (gathers && batch.targets[row] == kernels::kNone) continue;
    if (gathers) scored.add_copies({row - rows.begin, row - rows.begin + 1});
    targets.push_back(batch.targets[row]);
    if (!batch.weights.empty()) weights.push_back(batch.weights[row]);
  }
  if (gathers) {
    if (teacher.head != nullptr) teacher.inputs = scored.apply(teacher.inputs);
    states = ops::mix_rows(tape, states, std::move(scored));
  }
  Device& device = states.value.device();
  ops::head_cross_entropy(tape, head.language_inputs(tape, states), head.language(),
                          Tensor::from_host(device, targets), term,
                          hides_all_to_all ? states.value.rows() / 2 : 0,
                          weights.empty() ? Tensor() : Tensor::from_host(device, weights), teacher);
}

std::unique_ptr<Loss> language_loss(const config::Run& run) {
  return run.model().heads().language() ? std::make_unique<LanguageLoss>(run) : nullptr;
}

}  // namespace moiety
