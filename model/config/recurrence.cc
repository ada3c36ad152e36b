#include "model/config/recurrence.h"

#include "absl/algorithm/container.h"
#include "model/config/attention.h"
#include "runtime/base/error.h"

namespace moiety {

void resolve_recurrence(config::Model& model) {
  if (model.recurrence().layers().empty()) {
    // A Hugging Face model may have been cut to layers without one.
    if (!has_only_defaults(model.recurrence()) && !model.has_family())
      refuse("model.recurrence needs model.recurrence.layers");
    return model.clear_recurrence();
  }
  config::Recurrence& own = *model.mutable_recurrence();
  const bool is_mamba = own.kind() == config::Recurrence::MAMBA2;
  if (!own.has_heads()) own.set_heads(model.attention().heads());
  if (!own.has_head_size()) own.set_head_size(model.attention().head_size());
  if (!own.has_key_heads()) own.set_key_heads(is_mamba ? 1 : own.heads());
  if (!own.has_key_size()) own.set_key_size(own.head_size());
  if (!own.has_convolution_bias()) own.set_convolution_bias(is_mamba);
  if (own.heads() % own.key_heads() != 0) {
    refuse("model.recurrence.key_heads (", own.key_heads(),
           ") must divide model.recurrence.heads (", own.heads(), ")");
  }
  if (own.bias() && !is_mamba) refuse("model.recurrence.bias needs model.recurrence.kind=MAMBA2");
  if (own.has_most_step() && own.most_step() < own.least_step())
    refuse("model.recurrence.most_step is below least_step");
  check_layers(model, own.layers(), "model.recurrence.layers");
}

bool is_recurrent(const config::Model& model, int layer) {
  return absl::c_linear_search(model.recurrence().layers(), layer);
}

}  // namespace moiety
