#include "launcher/eval/validation_sums.h"

#include <algorithm>
#include <cmath>

#include "runtime/kernels/team.h"

namespace moiety {

void ValidationSums::add_answers(const Decoder& decoder, const Tensor& states, const Batch& batch) {
  std::vector<int32_t> rows;
  std::vector<size_t> ends;
  for (const Range answer : batch.answers) {
    for (int64_t row = answer.begin; row < answer.end; ++row) {
      if (batch.targets[row] != kernels::kNone) rows.push_back(static_cast<int32_t>(row));
    }
    ends.push_back(rows.size());
  }
  const std::vector<int32_t> guesses = decoder.likeliest_tokens(states, rows);
  size_t next = 0;
  for (const size_t end : ends) {
    while (next < end && guesses[next] == batch.targets[rows[next]]) ++next;
    sums_[kRightAnswers] += next == end ? 1 : 0;
    next = end;
  }
  sums_[kAnswers] += static_cast<double>(ends.size());
  sums_[kTargets] += static_cast<double>(batch.target_count());
}

void ValidationSums::add_heads(const Decoder& decoder, const Tensor& states, const Batch& batch) {
  if (batch.examples.empty()) return;
  const auto predicted = decoder.predict(states, batch);
  const size_t classes = predicted.logits.size() / batch.examples.size();
  for (size_t index = 0; index < batch.examples.size(); ++index) {
    const Example& example = batch.examples[index];
    if (example.label >= 0) {
      const auto logits = std::span(predicted.logits).subspan(index * classes, classes);
      ++sums_[kLabels];
      sums_[kLabelLoss] += log_sum_exp(logits) - logits[example.label];
      sums_[kRightLabels] +=
          std::ranges::max_element(logits) - logits.begin() == example.label ? 1 : 0;
    }
    if (example.action.empty()) continue;
    double squares = 0;
    size_t place = index * example.action.size();
    for (const double wanted : example.action) {
      squares += std::pow(predicted.actions[place++] - wanted, 2);
    }
    ++sums_[kActions];
    sums_[kActionLoss] += squares / static_cast<double>(example.action.size());
    sums_[kActionDistance] += std::sqrt(squares);
  }
}

void ValidationSums::add_retrieval(const RetrievalSums& retrieval) {
  sums_[kPairs] += retrieval.pairs;
  sums_[kPairLoss] += retrieval.loss;
  sums_[kTextFirst] += retrieval.first[0];
  sums_[kTextInFive] += retrieval.in_first_five[0];
  sums_[kMediaFirst] += retrieval.first[1];
  sums_[kMediaInFive] += retrieval.in_first_five[1];
}

ValidationSums& ValidationSums::operator+=(const ValidationSums& other) {
  std::ranges::transform(sums_, other.sums_, sums_.begin(), std::plus<>());
  return *this;
}

std::optional<double> ValidationSums::loss() const {
  if (sums_[kTargets] > 0) return sums_[kLanguageLoss] / sums_[kTargets];
  std::optional<double> total;
  for (const auto& [sum, count] :
       {std::pair{kLabelLoss, kLabels}, {kActionLoss, kActions}, {kPairLoss, kPairs}}) {
    if (sums_[count] > 0) total = total.value_or(0) + sums_[sum] / sums_[count];
  }
  return total;
}

void ValidationSums::list_figures(const std::string& suffix, Figures& figures) const {
  const auto add = [&](const char* name, Sum sum, Sum count) {
    if (sums_[count] == 0) return;
    figures.emplace_back(concat("validation_", name, suffix), sums_[sum] / sums_[count]);
  };
  add("accuracy", kRightAnswers, kAnswers);
  add("classifier_loss", kLabelLoss, kLabels);
  add("classifier_accuracy", kRightLabels, kLabels);
  add("action_loss", kActionLoss, kActions);
  add("action_error", kActionDistance, kActions);
  add("contrastive_loss", kPairLoss, kPairs);
  add("media_to_text_recall_1", kTextFirst, kPairs);
  add("media_to_text_recall_5", kTextInFive, kPairs);
  add("text_to_media_recall_1", kMediaFirst, kPairs);
  add("text_to_media_recall_5", kMediaInFive, kPairs);
}

}  // namespace moiety
