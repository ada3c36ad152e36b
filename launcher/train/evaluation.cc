#include "launcher/train/evaluation.h"

#include <algorithm>
#include <array>

#include "launcher/train/shares.h"

namespace moiety {
namespace {

enum ValidationSum : uint8_t { kLossSum, kTargets, kAnswers, kRightAnswers, kValidationSums };
using ValidationSums = std::array<double, kValidationSums>;

int64_t count_right_answers(const Decoder& decoder, const Tensor& states, const Batch& batch) {
  std::vector<int32_t> rows;
  for (const Range answer : batch.answers) {
    for (int64_t row = answer.begin; row < answer.end; ++row) {
      rows.push_back(static_cast<int32_t>(row));
    }
  }
  const std::vector<int32_t> guesses = decoder.likeliest_tokens(states, rows);
  auto guess = guesses.begin();
  int64_t right = 0;
  for (const Range answer : batch.answers) {
    if (std::equal(guess, guess + answer.size(), batch.targets.begin() + answer.begin)) ++right;
    guess += answer.size();
  }
  return right;
}

ValidationSums score_source(LocalModel& model, const Dataset& data, size_t source,
                            int64_t micro_batch) {
  const World& world = model.world();
  const LossTerm language{Tensor::zeros(model.store.device(), DType::kF64, {1})};
  ValidationSums sums{};
  for (const Range samples : micro_batches_of({0, data.samples_in(source)}, world, micro_batch)) {
    Batch batch;
    world.together("reading validation data",
                   [&] { batch = data.sequential_batch(samples, source); });
    Tape tape(false);
    const Tensor states = model.decoder.add_losses(tape, batch, {language});
    sums[kTargets] += static_cast<double>(batch.target_count());
    sums[kAnswers] += static_cast<double>(batch.answers.size());
    sums[kRightAnswers] += static_cast<double>(count_right_answers(model.decoder, states, batch));
    // This keeps the next batch from being queued early, and its time out of the next step's.
    model.store.device().compute().synchronize();
    model.communicator.take_time();
  }
  sums[kLossSum] = language.total.to_host<double>()[0];
  world.sum(sums, "the sum of the validation loss");
  return sums;
}

}  // namespace

void Evaluation::add_to(StepReport& report) const {
  report.validation_loss = loss;
  report.extras.insert(report.extras.end(), details.begin(), details.end());
}

Evaluation evaluate(LocalModel& model, const Dataset& data, int64_t micro_batch) {
  Evaluation result{};
  const auto add_accuracy = [&](const std::string& suffix, const ValidationSums& sums) {
    if (sums[kAnswers] == 0) return;
    result.details.emplace_back("validation_accuracy" + suffix,
                                sums[kRightAnswers] / sums[kAnswers]);
  };
  ValidationSums total{};
  for (size_t source = 0; source < data.names().size(); ++source) {
    const ValidationSums sums = score_source(model, data, source, micro_batch);
    std::ranges::transform(total, sums, total.begin(), std::plus<>());
    if (data.names().size() == 1) break;
    const std::string suffix = "/" + data.names()[source];
    result.details.emplace_back("validation_loss" + suffix, sums[kLossSum] / sums[kTargets]);
    add_accuracy(suffix, sums);
  }
  add_accuracy("", total);
  result.loss = total[kLossSum] / total[kTargets];
  result.tokens = static_cast<int64_t>(total[kTargets]);
  return result;
}

}  // namespace moiety
