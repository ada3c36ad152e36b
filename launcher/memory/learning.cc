#include "launcher/memory/learning.h"

#include "launcher/config/optimizer.h"
#include "launcher/config/recipe.h"

namespace moiety {

std::vector<Learning> learning_in_stages(const config::Run& run, const ModelOutline& model) {
  const auto optimizer = make_optimizer(run.optimizer());
  std::vector<Learning> stages(stage_count(run));
  for (const Parameter& parameter : model.parameters.all()) {
    if (!parameter.trained) continue;
    const std::optional<int> group = group_of(run, parameter.name);
    const double size = real(element_count(parameter.shape));
    for (int stage = 0; stage < std::ssize(stages); ++stage) {
      Learning::Elements& elements =
          parameter.of_experts() ? stages[stage].experts : stages[stage].replicated;
      if (is_frozen(run, group, stage)) {
        elements.frozen += size;
        stages[stage].frozen += real(parameter.global_size());
        continue;
      }
      elements.learning += size;
      elements.state += size * real(std::ssize(optimizer->state_of(parameter)));
      if (optimizer->needs_whole_matrices(parameter))
        elements.largest_whole = std::max(elements.largest_whole, size);
    }
  }
  return stages;
}

Learning most_learning(const config::Run& run, const ModelOutline& model) {
  return std::ranges::min(learning_in_stages(run, model), {}, &Learning::frozen);
}

}  // namespace moiety
