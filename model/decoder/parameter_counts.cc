#include "model/decoder/parameter_counts.h"

#include "model/decoder/decoder.h"
#include "model/decoder/footprint.h"

namespace moiety {

std::map<std::string, Shape> replicated_parameters(const config::Model& model) {
  std::deque<Parameter> list;
  const Declarer declare(list);
  const Inputs inputs(model, nullptr, declare);
  const config::Experts& experts = model.experts();
  for (int layer = 0; layer < model.layers(); ++layer) {
    const Declarer block = declare.within(concat("layers.", layer));
    const BlockFront front(model, layer, block);
    if (!is_moe_layer(model, layer)) {
      const FeedForward dense(model, model.dense().width(), block.within("dense"));
      continue;
    }
    block.matrix("router.weight", experts.count(), model.width());
    if (experts.shared_width() == 0) continue;
    const FeedForward shared(model, experts.shared_width(), block.within("shared"));
    if (experts.shared_gate()) block.matrix("shared.gate", 1, model.width());
  }
  const Norm final_norm(model, "final_norm", declare);
  if (model.heads().language() && !model.tie_embeddings()) {
    declare.matrix("head", model.vocabulary(), model.width());
  }
  const TaskHeads heads(model, declare.within("heads"));
  std::map<std::string, Shape> shapes;
  for (const Parameter& parameter : list) shapes[parameter.name] = parameter.shape;
  return shapes;
}

ParameterCounts count_parameters(const config::Model& model) {
  const int64_t one_of_each_layer = moe_layer_count(model) * expert_size(model);
  const int64_t chosen = one_of_each_layer * model.router().top_k();
  ParameterCounts counts{one_of_each_layer * model.experts().count(), chosen, chosen};
  for (const auto& [name, shape] : replicated_parameters(model)) {
    counts.total += element_count(shape);
    counts.active += element_count(shape);
    const bool per_sample = name.starts_with("image.") || name.starts_with("audio.") ||
                            name.starts_with("heads.") || name.ends_with(".key_value");
    if (shape.size() > 1 && !per_sample) counts.active_in_matrices += element_count(shape);
  }
  return counts;
}

}  // namespace moiety
