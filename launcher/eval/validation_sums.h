#pragma once

#include <array>
#include <optional>

#include "launcher/losses/retrieval.h"

namespace moiety {

using Figures = std::vector<std::pair<std::string, double>>;

// What validation adds up over rows, and the figures that follow.
class ValidationSums {
 public:
  // These add this rank's share. `states` are the decoder's for the batch.
  void add_answers(const Decoder& decoder, const Tensor& states, const Batch& batch);
  void add_heads(const Decoder& decoder, const Tensor& states, const Batch& batch);
  void add_language_loss(double sum) { sums_[kLanguageLoss] += sum; }
  void add_retrieval(const RetrievalSums& retrieval);

  // All ranks call this together.
  void sum_over(const World& world) { world.sum(sums_, "the sum of the validation loss"); }
  ValidationSums& operator+=(const ValidationSums& other);

  int64_t targets() const { return static_cast<int64_t>(sums_[kTargets]); }
  // The mean cross-entropy of text; without any, the sum of the other heads' losses, if any.
  std::optional<double> loss() const;
  // All but that, with the suffix after each key.
  void list_figures(const std::string& suffix, Figures& figures) const;

 private:
  enum Sum : uint8_t {
    kTargets,
    kLanguageLoss,
    kAnswers,
    kRightAnswers,
    kLabels,
    kLabelLoss,
    kRightLabels,
    kActions,
    kActionLoss,
    kActionDistance,
    kPairs,
    kPairLoss,
    kTextFirst,
    kTextInFive,
    kMediaFirst,
    kMediaInFive,
    kSums
  };

  std::array<double, kSums> sums_{};
};

}  // namespace moiety
