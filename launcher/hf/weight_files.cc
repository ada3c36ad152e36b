#include "launcher/hf/weight_files.h"

#include "launcher/hf/quantization.h"
#include "model/hf/settings.h"

namespace moiety {

namespace fs = std::filesystem;

namespace {

// Some whole rows of ours, counted from the start of the piece.
std::vector<float> read_rearranged(const WeightFiles::Source& source, int64_t width, Range rows) {
  std::vector<int64_t> there = indices_in(rows);
  if (!source.rows_there.empty()) {
    for (int64_t& row : there) row = source.rows_there[row];
  }
  if (!source.is_transposed()) return source.weight->read_rows(source.first, width, there);
  const int64_t height = source.shape[source.shape.size() - 2];
  const int64_t within = source.first % (height * width);
  return source.weight->read_transposed(source.first - within + within / width, height,
                                        indices_in({0, width}), there);
}

}  // namespace

void WeightFiles::Source::read_into(const Tensor& target, Range elements) const {
  const Range wanted{elements.begin - ours.begin, elements.end - ours.begin};
  if (!is_rearranged() && !weight->blocks) {
    return weight->entry.file->read_into(target, weight->entry.key, weight->shape,
                                         {first + wanted.begin, first + wanted.end});
  }
  const int64_t width = rows_there.empty() ? shape.back() : ours.size() / std::ssize(rows_there);
  for (int64_t begin = wanted.begin; begin < wanted.end; begin += kBandElements) {
    const int64_t end = smaller(begin + kBandElements, wanted.end);
    const Range rows{begin / width, divide_up(end, width)};
    const std::vector<float> values =
        is_rearranged() ? read_rearranged(*this, width, rows)
                        : weight->read({first + rows.begin * width, first + rows.end * width});
    // A queued upload holds a copy of its bytes. The one before ran while these were decoded.
    target.device().compute().synchronize();
    upload_floats(target.elements({begin - wanted.begin, end - wanted.begin}), DType::kF32,
                  &values[begin % width]);
  }
}

WeightFiles::WeightFiles(const fs::path& folder, const std::optional<BlockFormat>& quantization)
    : folder_(folder) {
  open_all();
  if (quantization) join_codes_and_scales(*quantization, weights_);
}

void WeightFiles::open_all() {
  if (fs::exists(fs::symlink_status(folder_ / kSingleWeightFile))) {
    open(folder_ / kSingleWeightFile);
    return;
  }
  const fs::path index = folder_ / kWeightIndexFile;
  if (!fs::exists(index)) {
    refuse(folder_.string(), " has neither ", kSingleWeightFile, " nor ", kWeightIndexFile,
           ". Weights in other formats can be converted with transformers' save_pretrained");
  }
  std::map<std::string, const SafetensorsFile*> opened;
  for (const auto& [tensor, name] : parse_weight_index(read_small_file(index), index)) {
    const SafetensorsFile*& file = opened[name];
    if (file == nullptr) file = &open(folder_ / name);
    if (!file->tensors().contains(tensor)) {
      refuse(file->path().string(), " has no tensor ", tensor, ", though the index lists it there");
    }
  }
}

const SafetensorsFile& WeightFiles::open(const fs::path& path) {
  const SafetensorsFile& file = files_.emplace_back(path);
  for (const auto& [name, tensor] : file.tensors()) {
    const auto [other, is_new] = weights_.emplace(name, StoredWeight{{&file, name}, tensor.shape});
    if (is_new) continue;
    refuse(name, " is both in ", other->second.entry.file->path().string(), " and in ",
           path.string());
  }
  return file;
}

std::vector<fs::path> WeightFiles::paths() const {
  std::vector<fs::path> paths;
  paths.reserve(files_.size());
  for (const SafetensorsFile& file : files_) paths.emplace_back(file.path());
  return paths;
}

const StoredWeight* WeightFiles::find(const std::string& name) const {
  const auto found = weights_.find(name);
  return found == weights_.end() ? nullptr : &found->second;
}

WeightFiles::Source WeightFiles::match(const HfPiece& piece) {
  for (const HfTensor& tensor : piece.tensors) {
    if (tensor.name.empty() && &tensor == piece.tensors.data())
      return sources_[piece.key].emplace_back(tensor);
    if (const StoredWeight* weight = find(tensor.name))
      return sources_[piece.key].emplace_back(tensor, weight);
  }
  if (piece.is_placeholder) return {};
  const bool may_be_fused = piece.expert >= 0 && piece.tensors.size() > 1;
  refuse(folder_.string(), " has no tensor ", piece.tensors[0].name,
         may_be_fused ? " (nor " + piece.tensors[1].name + ")" : "");
}

bool WeightFiles::fill(const Slice& slice, const Read& read) const {
  const auto found = sources_.find(slice.key());
  if (found == sources_.end()) return false;
  for (const Source& source : found->second) {
    const Range elements{larger(slice.elements.begin, source.ours.begin),
                         smaller(slice.elements.end, source.ours.end)};
    if (elements.size() <= 0) continue;
    const int64_t begin = elements.begin - slice.elements.begin;
    const Tensor data = slice.data.elements({begin, begin + elements.size()});
    read(source, {slice.parameter, slice.expert, elements, data});
  }
  return true;
}

std::optional<QuantizedRows> WeightFiles::quantized_rows(const std::string& key, Range rows) const {
  std::optional<QuantizedRows> result;
  for (const Source& source : sources_.at(key)) {
    if (source.weight == nullptr || source.layout != HfLayout::kPlain) return std::nullopt;
    const std::optional<BlockFormat>& format = source.weight->blocks;
    if (!format || (result && result->format != *format)) return std::nullopt;
    const int64_t width = source.shape.back();
    if (!result) result = QuantizedRows{*format, width};
    for (const auto& [elements, first] : source.runs({rows.begin * width, rows.end * width}))
      source.weight->append_quantized({first / width, (first + elements.size()) / width}, *result);
  }
  return result;
}

}  // namespace moiety
