#include "launcher/memory/learning.h"

#include <algorithm>

#include "launcher/config/recipe.h"
#include "model/config/architecture.h"
#include "model/decoder/footprint.h"
#include "model/decoder/parameter_counts.h"

namespace moiety {

std::vector<Learning> learning_in_stages(const config::Run& run) {
  if (run.optimizer().groups().empty()) return {Learning()};
  const config::Model& model = run.model();
  const auto all_experts =
      static_cast<double>(expert_size(model) * model.experts().count() * moe_layer_count(model));
  std::vector<Learning> stages(stage_count(run));
  for (const ListedParameter& parameter : list_parameters(model)) {
    const std::optional<int> group = group_of(run, parameter.name);
    for (int stage = 0; stage < std::ssize(stages); ++stage) {
      if (!is_frozen(run, group, stage)) continue;
      stages[stage].frozen += parameter.trained_size;
      if (!parameter.of_experts) {
        stages[stage].frozen_replicated += static_cast<double>(parameter.trained_size);
      }
    }
  }
  for (Learning& stage : stages) {
    const double frozen_experts = static_cast<double>(stage.frozen) - stage.frozen_replicated;
    if (all_experts > 0) stage.share_of_experts = 1 - frozen_experts / all_experts;
  }
  return stages;
}

int64_t most_learning_parameters(const config::Run& run) {
  return count_parameters(run.model()).total -
         std::ranges::min(learning_in_stages(run), {}, &Learning::frozen).frozen;
}

}  // namespace moiety
