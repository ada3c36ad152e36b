#pragma once

#include "model/config/architecture.pb.h"
#include "runtime/base/attention_shape.h"

namespace moiety {

// Fills in the settings that follow from others, and refuses an impossible shape.
void resolve_architecture(config::Model& model);

// Clears where a model came from, and how it is trained or sampled. None of that changes a logit.
void clear_origin_and_training(config::Model& model);

// The rest take a resolved architecture.
Heads heads_of(const config::Model& model);
Heads cross_heads_of(const config::Model& model);  // of gated fusion
int64_t window_of(const config::Model& model, int layer);
bool is_moe_layer(const config::Model& model, int layer);
int moe_layer_count(const config::Model& model);

}  // namespace moiety
