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

config::Model stored_architecture(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  return parse_hf_config(read_small_file(path), path).model;
}

// transformers 5 has other names in memory than in published files, and can save those too.
std::string name_in_memory(const std::string& name) {
  return absl::StrReplaceAll(
      name, {{".block_sparse_moe.", ".mlp."}, {".mlp.moe_statics.", ".mlp.gate.moe_statics."}});
}

// The matrix of the dense layer that an expert's matrix starts from.
std::string dense_name_of(const HfTensor& tensor) {
  return absl::StrReplaceAll(tensor.name, {{concat(".experts.", tensor.expert, "."), "."}});
}

}  // namespace

PretrainedWeights::PretrainedWeights(const config::Model& model)
    : model_(model),
      stored_model_(stored_architecture(model.pretrained())),
      files_(model.pretrained()) {
  if (stored_model_.family() != model.family()) {
    refuse(model.pretrained(), " holds a model of the family ", stored_model_.family(),
           ", but model.family is ", model.family());
  }
  for (const HfTensor& tensor : hf_tensors(model, *find_hf_family(model.family()))) {
    if (!is_added_by_upcycling(tensor)) match(tensor);
  }
  check_tied_head();
  refuse_unexpected();
}

bool PretrainedWeights::is_added_by_upcycling(const HfTensor& tensor) const {
  return is_upcycled(model_) && (tensor.is_router || absl::StrContains(tensor.key, ".shared."));
}

std::optional<PretrainedWeights::Source> PretrainedWeights::find(const HfTensor& tensor) const {
  std::vector<HfTensor::Fused> places{{tensor.name, tensor.shape}};
  if (tensor.expert >= 0 && is_upcycled(model_)) {
    places = {{dense_name_of(tensor), tensor.shape}};
  } else if (tensor.expert >= 0) {
    places.push_back(tensor.fused);
  } else if (stored_model_.tie_embeddings() &&
             (tensor.key == "embedding" || tensor.key == "head")) {
    places.push_back({tensor.key == "head" ? kEmbeddingName : kHeadName, tensor.shape});
  }
  for (const HfTensor::Fused& place : places) {
    for (const std::string& name : {place.name, name_in_memory(place.name)}) {
      const auto found = files_.file_of().find(name);
      if (found == files_.file_of().end()) continue;
      return Source{tensor, found->second, {name, place.shape, place.first}};
    }
  }
  if (tensor.key.empty()) return std::nullopt;
  refuse(model_.pretrained(), " has no tensor ", places.front().name,
         tensor.expert >= 0 && places.size() > 1 ? " (nor " + places.back().name + ")" : "");
}

void PretrainedWeights::match(const HfTensor& tensor) {
  const std::optional<Source> source = find(tensor);
  if (!source) return;
  source->file->format_of(source->stored.name, source->stored.shape);
  if (tensor.key.empty() && !tensor.trained && root_mean_square(*source) != 0) {
    refuse(model_.pretrained(), " has a selection bias (", tensor.name,
           "), but model.router.selection_bias is false");
  }
  used_.insert(source->stored.name);
  sources_[tensor.key].push_back(*source);
}

// Some files store tied embeddings twice.
void PretrainedWeights::check_tied_head() {
  const auto head = files_.file_of().find(kHeadName);
  if (head == files_.file_of().end() || used_.contains(kHeadName)) return;
  const Source& embedding = sources_.at("embedding").front();
  const Shape& shape = embedding.stored.shape;
  head->second->stream(kHeadName, shape, {0, element_count(shape)}, [&](auto bytes, Range piece) {
    embedding.file->stream(kEmbeddingName, shape, piece, [&](auto other_bytes, Range) {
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
  const auto& [name, shape, first] = source.stored;
  const auto [entry, is_new] = root_mean_squares_.emplace(name, 0);
  if (!is_new) return entry->second;
  const FloatFormat format = source.file->format_of(name, shape);
  std::vector<float> values;
  double squares = 0;
  source.file->stream(name, shape, {0, element_count(shape)}, [&](auto bytes, Range piece) {
    values.resize(piece.size());
    decode_floats(format, bytes, values);
    for (const double value : values) squares += value * value;
  });
  return entry->second = std::sqrt(squares / static_cast<double>(element_count(shape)));
}

// The sum is made in fp32, so that a bf16 value is its master weight rounded.
void PretrainedWeights::read_with_noise(const Source& source, const Slice& part, int64_t first,
                                        uint64_t seed) {
  const Tensor values(part.data.device(), DType::kF32, part.data.shape());
  source.file->read_into(values, source.stored.name, source.stored.shape,
                         {first, first + part.elements.size()});
  Parameter random = *part.parameter;
  random.deviation = static_cast<float>(model_.upcycle_noise() * root_mean_square(source));
  const Tensor noise = values.like();
  initialize({&random, part.expert, part.elements, noise}, seed);
  ops::add_into(values, values, noise);
  ops::convert_into(part.data, values);
}

void PretrainedWeights::fill(const Slice& slice, uint64_t seed) {
  const std::string key = slice.key();
  const auto found = sources_.find(key);
  if (found == sources_.end()) {
    // New shared experts add nothing at first, but learn.
    key.ends_with(".shared.down") ? slice.data.clear() : initialize(slice, seed);
    return;
  }
  const bool is_noisy = slice.expert >= 0 && model_.upcycle_noise() > 0;
  for (const Source& source : found->second) {
    for (const auto& [elements, first_there] : source.tensor.runs(slice.elements)) {
      const int64_t first = source.stored.first + first_there;
      const Tensor data = slice.data.elements(
          {elements.begin - slice.elements.begin, elements.end - slice.elements.begin});
      if (is_noisy) {
        read_with_noise(source, {slice.parameter, slice.expert, elements, data}, first, seed);
      } else {
        source.file->read_into(data, source.stored.name, source.stored.shape,
                               {first, first + elements.size()});
      }
    }
  }
}

}  // namespace moiety
