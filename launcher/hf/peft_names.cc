#include "launcher/hf/peft_names.h"

#include "absl/strings/str_replace.h"
#include "model/hf/wrapper.h"

namespace moiety {
namespace {

// Those of the model that the adapter is for, which may wrap the text model.
std::vector<HfPiece> pieces_in_base(const config::Model& model, HfFamily family) {
  family.stored_prefix = "model.";  // PEFT names modules, not files
  const HfWrapper* wrapper =
      model.pretrained_config().empty()
          ? nullptr
          : find_hf_wrapper(parse_settings(model.pretrained_config(), model.pretrained()));
  if (wrapper == nullptr) return hf_pieces(model, family);
  const HfWrapper::Prefix& prefix = wrapper->prefixes.front();
  if (prefix.wrapped.size() > 1) {
    refuse("moiety has no PEFT adapters for ", wrapper->name,
           ", whose modules have other names than its tensors. A merged export works");
  }
  family.tensors.insert(family.tensors.begin(), wrapper->tensors.begin(), wrapper->tensors.end());
  std::vector<HfPiece> pieces = hf_pieces(model, family);
  for (HfPiece& piece : pieces) {
    for (HfTensor& tensor : piece.tensors) {
      if (tensor.name.starts_with(prefix.plain))
        tensor.name.replace(0, prefix.plain.size(), prefix.wrapped[0]);
    }
  }
  return pieces;
}

std::string module_of(const HfTensor& tensor) {
  return tensor.name.substr(0, tensor.name.rfind('.'));
}

// Adds a piece's rows, and the names of those of its tensors that are laid out like the first.
void add_rows(const std::vector<HfTensor>& tensors, PeftLinear& linear) {
  const HfTensor& first = tensors.front();
  const int64_t width = first.shape.back();
  for (int64_t row = 0; row < first.ours.size() / width; ++row)
    linear.rows_there.push_back(first.first / width +
                                (first.rows_there.empty() ? row : first.rows_there[row]));
  linear.names.clear();
  for (const HfTensor& tensor : tensors) {
    if (tensor.shape == first.shape) linear.names.push_back(module_of(tensor));
  }
}

}  // namespace

std::string of_expert(const std::string& module, int64_t expert) {
  return absl::StrReplaceAll(module, {{".experts.0.", concat(".experts.", expert, ".")}});
}

PeftNames::PeftNames(const config::Model& model, const config::Lora& lora, const HfFamily& family)
    : outline_(model, lora) {
  for (HfPiece& piece : pieces_in_base(model, family)) {
    if (piece.expert <= 0 && piece.mtp_layer < 0) pieces_[piece.key].push_back(std::move(piece));
  }
  for (const Parameter& weight : outline_.parameters.all()) {
    for (const AdapterSite& site : adapter_sites(weight, model, lora))
      sites_.push_back(named(site));
  }
}

PeftSite PeftNames::named(const AdapterSite& site) const {
  PeftSite result{site};
  for (const HfPiece& piece : pieces_.at(site.weight->key_of_expert(0))) {
    const HfTensor& published = piece.tensors.front();
    const int64_t row = published.ours.begin / site.weight->shape[1];
    if (row < site.rows.begin || row >= site.rows.end) continue;
    if (published.shape.size() == 2) {
      if (published.first == 0) result.linears.emplace_back();
      add_rows(piece.tensors, result.linears.back());
    }
    std::vector<HfTensor> stacks = piece.tensors;
    std::erase_if(stacks, [](const HfTensor& each) { return !each.name.ends_with("_proj"); });
    // transformers gives all families that publish each expert apart the usual name, which is last.
    if (published.shape.size() == 2) std::ranges::reverse(stacks);
    if (!stacks.empty()) add_rows(stacks, result.stack);
  }
  return result;
}

std::string PeftNames::saved_module(const Parameter& parameter) const {
  const auto found = pieces_.find(parameter.name);
  const bool fits = parameter.name == "embedding" || parameter.name == "head" ||
                    parameter.name.ends_with("_norm");
  if (!fits || found == pieces_.end()) return "";
  const HfTensor& tensor = found->second.front().tensors.front();
  return tensor.name.empty() ? "" : module_of(tensor);
}

bool has_joint_shared_up(const config::Model& model) {
  const HfFamily* family = find_hf_family(model.family());
  return family != nullptr && std::ranges::count(family->tensors, "shared.up", &HfName::ours) > 0;
}

}  // namespace moiety
