#pragma once

#include <optional>

#include "model/config/architecture.pb.h"
#include "runtime/base/attention_shape.h"

namespace moiety {

// Fills in `model.attention`, and refuses an impossible one.
void resolve_attention(config::Model& model);

bool has_only_defaults(const google::protobuf::Message& settings);

// Refuses a layer in the list `field` that the model lacks.
void check_layers(const config::Model& model,
                  const google::protobuf::RepeatedField<int32_t>& layers, const char* field);

inline bool is_latent(const config::Model& model) {
  return model.attention().latent().kv_rank() > 0;
}

// The rest take a resolved architecture. A layer of multi-token prediction attends like the last.
Heads heads_of(const config::Model& model);  // of layers with a window, if others differ
Heads heads_of(const config::Model& model, int layer);
int64_t rope_size_of(const config::Model& model);
int64_t window_of(const config::Model& model, int layer);
bool has_indexer(const config::Model& model, int layer);
// The layer whose indexer selects this one's keys, if any does.
std::optional<int> selecting_layer(const config::Model& model, int layer);
// Whether the indexer's RoPE turns neighbours, as in GLM-5, which alone has shared layers.
bool has_paired_indexer(const config::Model& model);

}  // namespace moiety
