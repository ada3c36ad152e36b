#include "launcher/hf/weight_export.h"

#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "launcher/hf/weight_files.h"

namespace moiety {

WeightExport::WeightExport(const std::filesystem::path& checkpoint, config::Model model,
                           const ExportChoice& choice, FloatFormat format, int64_t shard_bytes)
    : checkpoint_(checkpoint), family_(*choice.family), format_(format) {
  if (choice.unties) model.set_tie_embeddings(false);
  std::set<std::string> keys;
  int64_t room = 0;
  for (HfPiece& piece : hf_pieces(model, family_)) {
    const HfTensor& tensor = piece.tensors.front();
    require(!tensor.name.empty(), family_.name, " has no name for ", piece.key);
    if (choice.unties && piece.key == "head") piece.key = "embedding";
    if (!piece.is_placeholder) {
      keys.insert(piece.key);
      if (checkpoint_.format_of(piece.key, piece.key_shape) != FloatFormat::kF32)
        refuse(checkpoint.string(), ": ", piece.key, " is not fp32");
    }
    // The pieces of a fused tensor follow one another, and go where the first does.
    if (tensor.first == 0) {
      const int64_t size = element_count(tensor.shape) * bytes_of_one(format_of(piece));
      if (shards_.empty() || size > room) {
        shards_.emplace_back();
        room = shard_bytes;
      }
      room = larger(0, room - size);
      bytes_ += size;
    }
    shards_.back().push_back(std::move(piece));
  }
  for (const auto& [key, tensor] : checkpoint_.tensors()) {
    if (!keys.contains(key)) refuse(checkpoint.string(), " has ", key, ", which the model lacks");
  }
}

// The families that store a selection bias route in fp32, whatever the type of the rest.
FloatFormat WeightExport::format_of(const HfPiece& piece) const {
  const bool in_fp32 = absl::StrContains(piece.key, ".router.") &&
                       absl::c_linear_search(family_.always_has, "router.selection_bias");
  return in_fp32 ? FloatFormat::kF32 : format_;
}

std::string WeightExport::name_of_shard(int64_t index) const {
  return shards() == 1 ? kSingleWeightFile
                       : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, shards());
}

void WeightExport::write_piece(const HfPiece& piece, OutputFile& file, int64_t offset) const {
  const HfTensor& tensor = piece.tensors.front();
  const FloatFormat format = format_of(piece);
  const int64_t size = bytes_of_one(format);
  if (piece.is_placeholder) {
    file.write_at(offset, std::string(element_count(tensor.shape) * size, '\0'));
    return;
  }
  std::string encoded;
  for (const HfTensor::Run& run : tensor.runs(tensor.ours)) {
    checkpoint_.stream(piece.key, piece.key_shape, run.elements, [&](auto bytes, Range some) {
      encoded.resize(some.size() * size);
      if (!encode_floats(format, bytes, encoded)) {
        refuse(tensor.name, " has a value that is not finite in ", stored_name_of(format),
               format == FloatFormat::kF16 ? ". Use --dtype bf16 or fp32" : "");
      }
      file.write_at(offset + (run.first + some.begin) * size, encoded);
    });
  }
}

void WeightExport::write_shard(int64_t index, const std::filesystem::path& folder) const {
  StoredTensors stored;
  for (const HfPiece& piece : shards_.at(index)) {
    stored[piece.tensors[0].name] = {stored_name_of(format_of(piece)), piece.tensors[0].shape};
  }
  OutputFile file(folder / name_of_shard(index), OutputFile::Mode::kCreateNew);
  file.append(lay_out_safetensors(stored));
  for (const HfPiece& piece : shards_[index]) {
    write_piece(piece, file, stored[piece.tensors[0].name].bytes.begin);
  }
  file.sync();
}

void WeightExport::write_index(const std::filesystem::path& folder) const {
  if (shards() == 1) return;
  nlohmann::json index{{"metadata", {{"total_size", bytes_}}}};
  for (int64_t shard = 0; shard < shards(); ++shard) {
    for (const HfPiece& piece : shards_[shard]) {
      index["weight_map"][piece.tensors[0].name] = name_of_shard(shard);
    }
  }
  write_atomically(folder / kWeightIndexFile, index.dump(2) + "\n");
}

}  // namespace moiety
