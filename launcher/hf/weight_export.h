#pragma once

#include <set>

#include "launcher/hf/carried.h"
#include "launcher/hf/merged_weights.h"

namespace moiety {

// A tensor that fits in memory, and is made when it is written.
struct ComputedTensor {
  Shape shape;
  std::function<std::vector<float>()> values;
};
using ComputedTensors = std::map<std::string, ComputedTensor>;

void write_computed_tensors(const std::filesystem::path& path, const ComputedTensors& tensors,
                            FloatFormat format);

// What an export has beside its decoder.
struct BesideDecoder {
  std::set<std::string> keys;  // that the checkpoint has for it
  std::string decoder_prefix = {};
  ComputedTensors tensors = {};  // that go into the decoder's files
  float final_norm_divisor = 1;
};

// A checkpoint's weights as the safetensors files of a Hugging Face folder. They pass from file to
// file in small pieces, so a model of any size takes little memory.
class WeightExport {
 public:
  // Refuses a checkpoint of another architecture. A file has at most `shard_bytes` of weights,
  // unless one tensor is larger. `carried` must outlive this, as must `merged`, which is null
  // without LoRA.
  WeightExport(const std::filesystem::path& checkpoint, config::Model model,
               const ExportChoice& choice, const CarriedTensors& carried, FloatFormat format,
               int64_t shard_bytes, MergedWeights* merged, BesideDecoder beside);

  int64_t shards() const { return std::ssize(shards_); }
  int64_t bytes() const { return bytes_; }

  // Shards are independent of each other, so ranks can share them out.
  void write_shard(int64_t index, const std::filesystem::path& folder) const;
  // Does nothing for a single shard.
  void write_index(const std::filesystem::path& folder) const;

 private:
  struct Shard {
    StoredTensors tensors;
    std::vector<HfPiece> pieces;  // the rest of the tensors are carried or computed
  };

  void add_tensor(const std::string& name, const StoredTensor& tensor, int64_t bytes);
  void add_piece(HfPiece piece);
  bool is_merged(const HfPiece& piece) const {
    return merged_ != nullptr && merged_->has(piece.key);
  }
  FloatFormat format_of(const HfPiece& piece) const;
  std::string name_of_shard(int64_t index) const;
  void write_piece(const HfPiece& piece, OutputFile& file, int64_t offset) const;
  void write_carried(const StoredWeight& weight, OutputFile& file, int64_t offset) const;

  SafetensorsFile checkpoint_;
  MergedWeights* merged_;
  const HfFamily& family_;
  FloatFormat format_;
  const StoredWeights& carried_;
  ComputedTensors computed_;
  float final_norm_divisor_;
  int64_t shard_bytes_;
  std::vector<Shard> shards_;
  int64_t room_ = 0;  // in the last shard
  int64_t bytes_ = 0;
};

}  // namespace moiety
