#include "launcher/hf/pretrained.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "model/hf/config.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

constexpr const char* kHeadName = "lm_head.weight";

// An expert's matrix starts from the dense layer's. The router and shared experts start fresh.
void upcycle(HfPiece& piece) {
  piece.tensors.resize(1);
  std::string& name = piece.tensors[0].name;
  absl::StrReplaceAll({{concat(".experts.", piece.expert, "."), "."}}, &name);
  if (absl::StrContains(piece.key, ".router.") || absl::StrContains(piece.key, ".shared."))
    name.clear();
}

}  // namespace

PretrainedWeights::PretrainedWeights(const config::Model& model) : model_(model), folder_(model) {
  // The file has a language head even if this model has no use for it.
  model_.mutable_heads()->set_language(true);
  // Nor has it rows for new tokens.
  model_.set_vocabulary(std::min(model.vocabulary(), folder_.architecture().vocabulary()));
  std::vector<HfPiece> pieces = folder_.pieces_of(model_);
  const std::string embedding =
      std::ranges::find(pieces, "embedding", &HfPiece::key)->tensors.front().name;
  for (HfPiece& piece : pieces) {
    if (is_upcycled(model)) upcycle(piece);
    if (piece.mtp_layer >= 0 && !folder_.has_part_of_mtp_layer(piece.mtp_layer))
      piece.tensors.front().name.clear();
    if (folder_.architecture().tie_embeddings() &&
        (piece.key == "embedding" || piece.key == "head")) {
      piece.tensors.push_back(piece.tensors.front());
      piece.tensors.back().name = piece.key == "head" ? embedding : folder_.name_of(kHeadName);
    }
    match(piece);
  }
  check_tied_head({model_.vocabulary(), model.width()});
  refuse_unexpected();
}

void PretrainedWeights::match(const HfPiece& piece) {
  const Source source = folder_.files().match(piece);
  if (source.weight == nullptr) return;
  source.weight->check(source.stored_shape());
  if (piece.is_placeholder && piece.key.ends_with("selection_bias") &&
      root_mean_square(source) != 0) {
    refuse(model_.pretrained(), " has a selection bias (", piece.tensors[0].name,
           "), but model.router.selection_bias is false");
  }
  used_.insert(source.name);
  if (piece.key == "embedding" || piece.key == "head") token_rows_[piece.key] = source.weight;
}

// Some files store tied embeddings twice.
void PretrainedWeights::check_tied_head(const Shape& shape) {
  const std::string name = folder_.name_of(kHeadName);
  const StoredWeight* head = folder_.files().find(name);
  if (head == nullptr || !used_.insert(name).second) return;
  head->check(shape);
  const StoredWeight& embedding = *token_rows_.at("embedding");
  for (const Range band : bands_of(element_count(shape))) {
    if (head->read(band) == embedding.read(band)) continue;
    refuse(model_.pretrained(), ": ", name, " differs from ", embedding.entry.key,
           ", but the embeddings are tied. Set model.tie_embeddings=false");
  }
}

void PretrainedWeights::refuse_unexpected() const {
  for (const auto& [name, weight] : folder_.files().weights()) {
    // Old files store RoPE's frequencies, which follow from the config.
    if (used_.contains(name) || name.ends_with(".rotary_emb.inv_freq")) continue;
    if (folder_.is_carried(name)) {
      // Codes that have no scales would mean nothing in an export.
      if (weight.entry.tensor().dtype.starts_with("F8")) weight.check(weight.shape);
      continue;
    }
    if (folder_.is_of_tower(name)) continue;  // see EncoderWeights
    const int layer = folder_.mtp_layer_of(name);
    const bool is_copy = name.ends_with(kMtpEmbeddingCopy) || name.ends_with(kMtpHeadCopy) ||
                         name.ends_with(".shared_head.weight");
    if (is_copy && layer >= 0 && layer < model_.mtp().layers()) continue;
    refuse(weight.entry.file->path().string(), " has the tensor ", weight.entry.key,
           ", which this ", model_.family(), " model has no place for");
  }
}

double PretrainedWeights::root_mean_square(const Source& source) {
  const auto [entry, is_new] = root_mean_squares_.emplace(source.name, 0);
  if (!is_new) return entry->second;
  const int64_t count = element_count(source.shape);
  double squares = 0;
  for (const Range band : bands_of(count)) {
    for (const double value : source.weight->read(band)) squares += value * value;
  }
  return entry->second = std::sqrt(squares / static_cast<double>(count));
}

// The sum is made in fp32, so that a bf16 value is its master weight rounded.
void PretrainedWeights::read_with_noise(const Source& source, const Slice& run, uint64_t seed) {
  const Tensor values(run.data.device(), DType::kF32, run.data.shape());
  source.read_into(values, run.elements);
  Parameter random = *run.parameter;
  random.deviation = static_cast<float>(model_.upcycle_noise() * root_mean_square(source));
  const Tensor noise = values.like();
  initialize({&random, run.expert, run.elements, noise}, seed);
  ops::add_into(values, values, noise);
  ops::convert_into(run.data, values);
}

// With the mean row, a new token's logit is the mean of the others, so it takes little from them.
void PretrainedWeights::fill_new_tokens(const Slice& slice) const {
  const int64_t width = model_.width();
  const int64_t tokens = model_.vocabulary();
  const int64_t first = larger(slice.elements.begin, tokens * width);
  const auto stored = token_rows_.find(slice.key());
  if (stored == token_rows_.end() || first >= slice.elements.end) return;
  std::vector<double> sums(width);
  for (const Range band : bands_of(tokens * width)) {
    int64_t element = band.begin;
    for (const float value : stored->second->read(band)) sums[element++ % width] += value;
  }
  std::vector<float> values;
  for (int64_t element = first; element < slice.elements.end; ++element)
    values.push_back(static_cast<float>(sums[element % width] / static_cast<double>(tokens)));
  upload_floats(slice.data.elements({first - slice.elements.begin, slice.elements.size()}),
                DType::kF32, values.data());
}

void PretrainedWeights::fill(const Slice& slice, uint64_t seed) {
  const bool is_matched = folder_.files().fill(slice, [&](const Source& source, const Slice& run) {
    if (source.weight != nullptr && run.expert >= 0 && model_.upcycle_noise() > 0) {
      read_with_noise(source, run, seed);
    } else if (source.weight != nullptr) {
      source.read_into(run.data, run.elements);
    } else if (run.key().ends_with(".shared.down")) {
      run.data.clear();  // new shared experts add nothing at first, but learn
    } else {
      initialize(run, seed);
    }
  });
  require(is_matched, slice.key(), " is not a parameter of the model");
  fill_new_tokens(slice);
}

std::optional<QuantizedRows> PretrainedWeights::quantized_rows(const std::string& key,
                                                               Range rows) const {
  if (model_.upcycle_noise() > 0) return std::nullopt;
  return folder_.files().quantized_rows(key, rows);
}

}  // namespace moiety
