#include "launcher/job/lora_settings.h"

#include "absl/algorithm/container.h"
#include "launcher/config/recipe.h"
#include "launcher/config/schema.h"
#include "launcher/hf/base_weights.h"
#include "launcher/hf/peft_import.h"
#include "launcher/job/earlier_run.h"
#include "launcher/tokenizer/vocabulary.h"
#include "model/config/name_patterns.h"
#include "model/decoder/decoder.h"
#include "model/hf/config.h"

namespace moiety {
namespace {

void check_lora_patterns(const std::string& field, const auto& patterns,
                         const std::vector<std::string>& names) {
  for (const std::string& pattern : patterns) {
    const auto is_matched = [&](const std::string& name) { return matches_part(pattern, name); };
    if (std::ranges::none_of(names, is_matched))
      refuse(field, " \"", pattern, "\" matches none of ", outline_of(names));
  }
}

void check_lora_patterns(const config::Model& model, const config::Lora& lora) {
  std::vector<std::string> trained;
  std::vector<std::string> projections;
  std::vector<std::string> sites;
  const ModelOutline outline(model);
  for (const Parameter& parameter : outline.parameters.all()) {
    if (parameter.trained) trained.push_back(parameter.name);
    if (is_projection(parameter)) projections.push_back(parameter.name);
    for (const AdapterSite& site : adapter_sites(parameter, model, lora))
      sites.push_back(site.name);
  }
  check_lora_patterns("lora.learn", lora.learn(), trained);
  check_lora_patterns("lora.unquantized", lora.unquantized(), projections);
  for (int index = 0; index < lora.targets_size(); ++index) {
    const std::string field = concat("lora.targets[", index, "].match");
    if (lora.targets(index).match().empty()) refuse(field, " is not set");
    check_lora_patterns(field, lora.targets(index).match(), sites);
  }
}

// A padded vocabulary has room for new tokens, so it need not have grown.
bool has_new_tokens(const config::Model& model) {
  if (model.vocabulary() >
      parse_hf_config(model.pretrained_config(), model.pretrained()).model.vocabulary())
    return true;
  return model.has_tokenizer() &&
         std::filesystem::exists(std::filesystem::path(model.pretrained()) / "tokenizer.json") &&
         largest_added_token(model.tokenizer()) > largest_added_token(model.pretrained());
}

// A frozen embedding would leave new tokens with the rows that they start with.
void let_new_tokens_learn(const config::Model& model, config::Lora& lora,
                          std::vector<std::string>& notices) {
  if (model.pretrained_config().empty() || !lora.learn().empty() || !has_new_tokens(model)) return;
  lora.add_learn("embedding");
  if (!model.tie_embeddings() && model.heads().language()) lora.add_learn("head");
  notices.emplace_back(
      "the embedding and the head learn in full, since there are new tokens (lora.learn)");
}

void put_earlier_first(auto earlier, auto& patterns) {
  for (const std::string& pattern : patterns) {
    if (!absl::c_linear_search(earlier, pattern)) *earlier.Add() = pattern;
  }
  patterns = std::move(earlier);
}

// A checkpoint has what PEFT's adapter has become, so that folder need no longer exist.
void keep_targets(const config::Lora& earlier, config::Lora& lora) {
  if (!lora.has_rank()) lora.set_rank(earlier.rank());
  if (!lora.has_alpha()) lora.set_alpha(earlier.alpha());
  if (!lora.has_rank_stabilized() && earlier.rank_stabilized()) lora.set_rank_stabilized(true);
  *lora.mutable_targets() = earlier.targets();
  put_earlier_first(earlier.learn(), *lora.mutable_learn());
}

// Adapters have learned on the base as it was rounded, so only a setting that is given changes it.
void keep_quantization(const config::Lora& earlier, config::Lora& lora) {
  if (!earlier.has_quantization()) return;
  if (lora.has_quantization() &&
      (lora.quantization() != earlier.quantization() || !lora.unquantized().empty()))
    return;
  lora.set_quantization(earlier.quantization());
  put_earlier_first(earlier.unquantized(), *lora.mutable_unquantized());
}

}  // namespace

void resolve_lora(config::Run& run, std::vector<std::string>& notices) {
  config::Lora& lora = *run.mutable_lora();
  config::Model& model = *run.mutable_model();
  if (!is_on(lora) && lora.adapter().empty()) {
    const std::vector<Setting> given = settings_in(lora);
    if (!lora.has_rank() && !given.empty())
      refuse("lora.", given.front().path, " needs a lora.rank");
    return;
  }
  if (model.pretrained().empty()) {
    if (!lora.adapter().empty()) refuse("lora.adapter needs its base as model.pretrained");
    notices.emplace_back("LoRA freezes fresh random weights, since model.pretrained is not set");
  } else if (is_upcycled(model)) {
    refuse(
        "LoRA cannot upcycle: the new experts would all stay alike. Upcycle without lora.rank "
        "first");
  }
  lora.set_joint_shared_up(has_joint_shared_up(model));
  const config::Lora earlier = earlier_manifest(run).value_or(checkpoint::Manifest()).run().lora();
  if (is_on(earlier)) keep_quantization(earlier, lora);
  if (!lora.adapter().empty()) {
    lora.set_adapter(std::filesystem::absolute(lora.adapter()).string());
    if (lora.targets().empty() && lora.adapter() == earlier.adapter()) keep_targets(earlier, lora);
    // With targets, it has been spelled out already.
    if (lora.targets().empty()) PeftAdapter(model, lora).describe(lora, notices);
    if (!is_on(lora)) refuse("lora.targets needs a lora.rank");
  }
  if (!lora.has_alpha()) lora.set_alpha(2 * lora.rank());
  let_new_tokens_learn(model, lora, notices);
  describe_base(model, lora);
  check_lora_patterns(model, lora);
  if (model.router().bias_rate() == 0) return;
  model.mutable_router()->set_bias_rate(0);
  notices.emplace_back(
      "model.router.bias_rate is 0, since LoRA leaves the selection bias as it is");
}

}  // namespace moiety
