// What the families with recurrent layers have in common.
#pragma once

#include "model/hf/family.h"

namespace moiety {

// `layer_types` as transformers 5 spells them, whichever names the file has.
std::vector<std::string> read_layer_types(const HfSettings& settings);

// For families in which a layer has either attention or a recurrence. `is_recurrent` speaks for
// layers that `layer_types` lacks.
void read_recurrent_layers(const HfSettings& settings, const std::function<bool(int)>& is_recurrent,
                           config::Model& model);
void write_recurrent_layers(const config::Model& model, const char* recurrent,
                            const char* attention, nlohmann::json& file);

// Mamba's `time_step_limit`.
void read_step_limits(const HfSettings& settings, config::Model& model);
void write_step_limits(const config::Model& model, nlohmann::json& file);

// Those of a Mamba-2 mixer, which is the module `name` of its layer.
std::vector<HfName> mamba_tensors(const std::string& name);

}  // namespace moiety
