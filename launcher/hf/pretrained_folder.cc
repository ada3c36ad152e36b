#include "launcher/hf/pretrained_folder.h"

#include "launcher/hf/quantization.h"
#include "model/hf/config.h"

namespace moiety {
namespace {

std::string config_path(const config::Model& model) {
  return std::filesystem::path(model.pretrained()) / "config.json";
}

}  // namespace

PretrainedFolder::PretrainedFolder(const config::Model& model)
    : settings_(parse_settings(read_small_file(config_path(model)), config_path(model))),
      architecture_(parse_hf_config(settings_.dump(), config_path(model)).model),
      files_(model.pretrained(), read_quantization(settings_, config_path(model))),
      wrapper_(find_hf_wrapper(settings_)),
      trained_mtp_layers_(model.mtp().layers()) {
  if (architecture_.family() != model.family()) {
    refuse(model.pretrained(), " holds a model of the family ", architecture_.family(),
           ", but model.family is ", model.family());
  }
  if (wrapper_ != nullptr) {
    for (const auto& [plain, wrapped] : wrapper_->prefixes) {
      const auto found = std::ranges::find_if(wrapped, [&](auto& it) { return has_prefix(it); });
      renamings_.emplace_back(plain, found == wrapped.end() ? wrapped.front() : *found);
    }
  }
  if (model.layers() == architecture_.layers()) find_mtp_layers();
}

bool PretrainedFolder::has_prefix(const std::string& prefix) const {
  const auto next = files_.weights().lower_bound(prefix);
  return next != files_.weights().end() && next->first.starts_with(prefix);
}

// The tensors decide, since many a config.json counts layers that its folder lacks.
void PretrainedFolder::find_mtp_layers() {
  const HfFamily& family = *find_hf_family(architecture_.family());
  for (int layer = 0; family.has_mtp() && layer < family.mtp.most_layers; ++layer) {
    bool is_mtp = false;  // and not a stray ordinary layer
    for (const std::string part : {"", "enorm.", "hnorm.", "eh_proj.", "shared_head.norm."}) {
      const std::string prefix = name_of(family.mtp.name_of(architecture_.layers(), layer, part));
      if (!has_prefix(prefix)) continue;
      mtp_prefixes_.emplace_back(prefix, layer);
      is_mtp = is_mtp || !part.empty();
    }
    if (is_mtp && mtp_layers_ == layer) ++mtp_layers_;
  }
}

std::string PretrainedFolder::name_of(const std::string& plain) const {
  for (const auto& [from, to] : renamings_) {
    if (plain.starts_with(from)) return to + plain.substr(from.size());
  }
  return plain;
}

std::vector<HfPiece> PretrainedFolder::pieces_of(const config::Model& model) const {
  HfFamily family = *find_hf_family(architecture_.family());
  if (wrapper_ == nullptr) return hf_pieces(model, family);
  family.tensors.insert(family.tensors.begin(), wrapper_->tensors.begin(), wrapper_->tensors.end());
  std::vector<HfPiece> pieces = hf_pieces(model, family);
  for (HfPiece& piece : pieces) {
    for (HfTensor& tensor : piece.tensors) {
      tensor.name = name_of(tensor.name);
      if (tensor.layout != HfLayout::kEitherWay) continue;
      const StoredWeight* weight = files_.find(tensor.name);
      const bool is_plain =
          weight == nullptr ? tensor.shape[1] == tensor.shape[2] : weight->shape == tensor.shape;
      tensor.layout = is_plain ? HfLayout::kPlain : HfLayout::kTransposed;
    }
  }
  return pieces;
}

int PretrainedFolder::mtp_layer_of(const std::string& name) const {
  for (const auto& [prefix, layer] : mtp_prefixes_) {
    if (name.starts_with(prefix)) return layer;
  }
  return -1;
}

bool PretrainedFolder::has_part_of_mtp_layer(int layer) const {
  return std::ranges::any_of(mtp_prefixes_, [&](auto& each) { return each.second == layer; });
}

bool PretrainedFolder::is_of_tower(const std::string& name) const {
  return wrapper_ != nullptr &&
         std::ranges::any_of(wrapper_->towers, [&](auto& it) { return name.starts_with(it); });
}

bool PretrainedFolder::is_carried(const std::string& name) const {
  const int layer = mtp_layer_of(name);
  return (is_of_tower(name) && !wrapper_->has_our_tower) ||
         (layer >= trained_mtp_layers_ && layer < mtp_layers_);
}

}  // namespace moiety
