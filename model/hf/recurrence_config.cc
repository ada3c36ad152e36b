#include "model/hf/recurrence_config.h"

#include "model/config/recurrence.h"

namespace moiety {

std::vector<std::string> read_layer_types(const HfSettings& settings) {
  auto types = settings.get_or("layer_types", std::vector<std::string>());
  std::ranges::replace(types, std::string("mamba"), "linear_attention");
  std::ranges::replace(types, std::string("attention"), "full_attention");
  return types;
}

void read_recurrent_layers(const HfSettings& settings, const std::function<bool(int)>& is_recurrent,
                           config::Model& model) {
  const std::vector<std::string> types = read_layer_types(settings);
  for (int layer = 0; layer < model.layers(); ++layer) {
    const bool is_listed = layer < std::ssize(types);
    if (is_listed ? types[layer] == "linear_attention" : is_recurrent(layer)) {
      model.mutable_recurrence()->add_layers(layer);
    } else if (is_listed && types[layer] != "full_attention") {
      settings.refuse_value("layer_types");
    }
  }
}

void write_recurrent_layers(const config::Model& model, const char* recurrent,
                            const char* attention, nlohmann::json& file) {
  nlohmann::json& types = file["layer_types"] = nlohmann::json::array();
  for (int layer = 0; layer < model.layers(); ++layer)
    types.push_back(is_recurrent(model, layer) ? recurrent : attention);
}

// transformers 5 writes infinity as {"__float__": "Infinity"}.
void read_step_limits(const HfSettings& settings, config::Model& model) {
  if (!settings.has("time_step_limit")) return;
  const nlohmann::json& limits = settings.values["time_step_limit"];
  if (!limits.is_array() || limits.size() != 2 || !limits[0].is_number() ||
      !(limits[1].is_number() || limits[1] == R"({"__float__": "Infinity"})"_json)) {
    settings.refuse_value("time_step_limit");
  }
  model.mutable_recurrence()->set_least_step(limits[0]);
  if (limits[1].is_number() && limits[1] < 1e30)
    model.mutable_recurrence()->set_most_step(limits[1]);
}

void write_step_limits(const config::Model& model, nlohmann::json& file) {
  const config::Recurrence& own = model.recurrence();
  file["time_step_limit"] = {own.least_step(), own.has_most_step() ? own.most_step() : 1e38};
  if (own.least_step() == 0 && !own.has_most_step()) file.erase("time_step_limit");
}

std::vector<HfName> mamba_tensors(const std::string& name) {
  return {{"recurrence.input*", name + ".in_proj.*"},
          {"recurrence.convolution", name + ".conv1d.weight", {}, HfLayout::kDepthwise},
          {"recurrence.convolution_bias", name + ".conv1d.bias"},
          {"recurrence.step_bias", name + ".dt_bias"},
          {"recurrence.log_rate", name + ".A_log"},
          {"recurrence.skip", name + ".D"},
          {"recurrence.gated_norm", name + ".norm.weight"},
          {"recurrence.output*", name + ".out_proj.*"}};
}

}  // namespace moiety
