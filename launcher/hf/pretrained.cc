#include "launcher/hf/pretrained.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "model/hf/config.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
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

PretrainedWeights::PretrainedWeights(const config::Model& model)
    : model_(model), files_(model.pretrained()) {
  const auto path = std::filesystem::path(model.pretrained()) / "config.json";
  const config::Model stored = parse_hf_config(read_small_file(path), path).model;
  if (stored.family() != model.family()) {
    refuse(model.pretrained(), " holds a model of the family ", stored.family(),
           ", but model.family is ", model.family());
  }
  // The file has a language head even if this model has no use for it.
  model_.mutable_heads()->set_language(true);
  for (HfPiece& piece : hf_pieces(model_, *find_hf_family(model.family()))) {
    if (is_upcycled(model)) upcycle(piece);
    if (stored.tie_embeddings() && (piece.key == "embedding" || piece.key == "head")) {
      piece.tensors.push_back(piece.tensors.front());
      piece.tensors.back().name = piece.key == "head" ? kEmbeddingName : kHeadName;
    }
    match(piece);
  }
  check_tied_head({model.vocabulary(), model.width()});
  refuse_unexpected();
}

void PretrainedWeights::match(const HfPiece& piece) {
  const Source source = files_.match(piece);
  if (source.file == nullptr) return;
  source.file->format_of(source.name, source.shape);
  if (piece.is_placeholder && piece.key.ends_with("selection_bias") &&
      root_mean_square(source) != 0) {
    refuse(model_.pretrained(), " has a selection bias (", piece.tensors[0].name,
           "), but model.router.selection_bias is false");
  }
  used_.insert(source.name);
}

// Some files store tied embeddings twice.
void PretrainedWeights::check_tied_head(const Shape& shape) {
  const auto head = files_.file_of().find(kHeadName);
  if (head == files_.file_of().end() || used_.contains(kHeadName)) return;
  const SafetensorsFile* embedding = files_.file_of().at(kEmbeddingName);
  head->second->stream(kHeadName, shape, {0, element_count(shape)}, [&](auto bytes, Range piece) {
    embedding->stream(kEmbeddingName, shape, piece, [&](auto other_bytes, Range) {
      if (bytes == other_bytes) return;
      refuse(model_.pretrained(), ": ", kHeadName, " differs from ", kEmbeddingName,
             ", but the embeddings are tied. Set model.tie_embeddings=false");
    });
  });
  used_.insert(kHeadName);
}

void PretrainedWeights::refuse_unexpected() const {
  for (const auto& [name, file] : files_.file_of()) {
    // Old files store RoPE's frequencies, which follow from the config.
    if (used_.contains(name) || name.ends_with(".rotary_emb.inv_freq")) continue;
    refuse(file->path().string(), " has the tensor ", name, ", which this ", model_.family(),
           " model has no place for");
  }
}

double PretrainedWeights::root_mean_square(const Source& source) {
  const auto [entry, is_new] = root_mean_squares_.emplace(source.name, 0);
  if (!is_new) return entry->second;
  const FloatFormat format = source.file->format_of(source.name, source.shape);
  const int64_t count = element_count(source.shape);
  std::vector<float> values;
  double squares = 0;
  source.file->stream(source.name, source.shape, {0, count}, [&](auto bytes, Range piece) {
    values.resize(piece.size());
    decode_floats(format, bytes, values);
    for (const double value : values) squares += value * value;
  });
  return entry->second = std::sqrt(squares / static_cast<double>(count));
}

// The sum is made in fp32, so that a bf16 value is its master weight rounded.
void PretrainedWeights::read_with_noise(const Source& source, const Slice& run, Range there,
                                        uint64_t seed) {
  const Tensor values(run.data.device(), DType::kF32, run.data.shape());
  source.file->read_into(values, source.name, source.shape, there);
  Parameter random = *run.parameter;
  random.deviation = static_cast<float>(model_.upcycle_noise() * root_mean_square(source));
  const Tensor noise = values.like();
  initialize({&random, run.expert, run.elements, noise}, seed);
  ops::add_into(values, values, noise);
  ops::convert_into(run.data, values);
}

void PretrainedWeights::fill(const Slice& slice, uint64_t seed) {
  const bool is_matched = files_.fill(slice, [&](const Source& source, auto& run, Range there) {
    if (source.file != nullptr && run.expert >= 0 && model_.upcycle_noise() > 0) {
      read_with_noise(source, run, there, seed);
    } else if (source.file != nullptr) {
      source.file->read_into(run.data, source.name, source.shape, there);
    } else if (run.key().ends_with(".shared.down")) {
      run.data.clear();  // new shared experts add nothing at first, but learn
    } else {
      initialize(run, seed);
    }
  });
  require(is_matched, slice.key(), " is not a parameter of the model");
}

}  // namespace moiety
