#include "launcher/hf/weight_files.h"

#include "launcher/hf/weight_index.h"

namespace moiety {

namespace fs = std::filesystem;

WeightFiles::WeightFiles(const fs::path& folder) {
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

}  // namespace moiety
