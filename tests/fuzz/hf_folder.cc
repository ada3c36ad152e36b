// The JSON files of a Hugging Face folder. They share a target because they share most code.
// Also includes: model/hf/families/*.cc
#include "model/batch.cc"
#include "model/config/architecture.cc"
#include "model/config/attention.cc"
#include "model/config/expert_sets.cc"
#include "model/config/media_shape.cc"
#include "model/config/recurrence.cc"
#include "model/hf/config.cc"
#include "model/hf/family.cc"
#include "model/hf/recurrence_config.cc"
#include "model/hf/rope_config.cc"
#include "model/hf/settings.cc"
#include "model/hf/wrapper.cc"
#include "tests/fuzz/fuzz.h"

void fuzz(std::string_view input) {
  if (input.find("weight_map") != std::string_view::npos) {
    for (const auto& [tensor, file] : moiety::parse_weight_index(input, "index")) {
      moiety::require(file.find('/') == std::string::npos, file, " is outside the folder");
    }
    return;
  }
  moiety::config::Model model = moiety::parse_hf_config(input, "config").model;
  moiety::add_stop_tokens(input, "generation config", model);
  for (const int id : model.stop_tokens()) {
    moiety::require(id >= 0 && id < model.vocabulary(), "a stop token is not in the vocabulary");
  }
}
