#pragma once

#include "model/config/attention.h"

namespace moiety {

// Fills in the settings that follow from others, and refuses an impossible shape.
void resolve_architecture(config::Model& model);

// Clears where a model came from, and how it is trained or sampled. None of that changes a logit.
void clear_origin_and_training(config::Model& model);

// The rest take a resolved architecture.
Heads cross_heads_of(const config::Model& model);  // of gated fusion
// Layers of multi-token prediction are numbered after the others, and count in all of these.
int block_count(const config::Model& model);
bool has_mixer(const config::Model& model, int layer);
bool has_feed_forward(const config::Model& model, int layer);
bool is_dense_layer(const config::Model& model, int layer);
bool is_moe_layer(const config::Model& model, int layer);
int moe_layer_count(const config::Model& model);
// At which routed experts work.
int64_t routed_width(const config::Model& model);

}  // namespace moiety
