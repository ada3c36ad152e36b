#include "launcher/hf/weight_files.h"

#include "model/hf/settings.h"

namespace moiety {

namespace fs = std::filesystem;

WeightFiles::WeightFiles(const fs::path& folder) : folder_(folder) {
  if (fs::exists(fs::symlink_status(folder / kSingleWeightFile))) {
    open(folder / kSingleWeightFile);
    return;
  }
  const fs::path index = folder / kWeightIndexFile;
  if (!fs::exists(index)) {
    refuse(folder.string(), " has neither ", kSingleWeightFile, " nor ", kWeightIndexFile,
           ". Weights in other formats can be converted with transformers' save_pretrained");
  }
  std::map<std::string, const SafetensorsFile*> opened;
  for (const auto& [tensor, name] : parse_weight_index(read_small_file(index), index)) {
    const SafetensorsFile*& file = opened[name];
    if (file == nullptr) file = &open(folder / name);
    if (!file->tensors().contains(tensor)) {
      refuse(file->path().string(), " has no tensor ", tensor, ", though the index lists it there");
    }
  }
}

const SafetensorsFile& WeightFiles::open(const fs::path& path) {
  const SafetensorsFile& file = files_.emplace_back(path);
  for (const auto& [name, tensor] : file.tensors()) {
    const auto [entry, is_new] = file_of_.emplace(name, &file);
    if (!is_new)
      refuse(name, " is both in ", entry->second->path().string(), " and in ", path.string());
  }
  return file;
}

WeightFiles::Source WeightFiles::match(const HfPiece& piece) {
  for (const HfTensor& tensor : piece.tensors) {
    if (tensor.name.empty() && &tensor == piece.tensors.data())
      return sources_[piece.key].emplace_back(tensor);
    if (const auto found = file_of_.find(tensor.name); found != file_of_.end())
      return sources_[piece.key].emplace_back(tensor, found->second);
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
    for (const auto& [elements, first] : source.runs(slice.elements)) {
      const int64_t begin = elements.begin - slice.elements.begin;
      const Tensor data = slice.data.elements({begin, begin + elements.size()});
      read(source, {slice.parameter, slice.expert, elements, data},
           {first, first + elements.size()});
    }
  }
  return true;
}

}  // namespace moiety
