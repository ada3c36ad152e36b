#pragma once

#include "model/hf/export_choice.h"
#include "runtime/io/safetensors.h"

namespace moiety {

// A checkpoint's weights as the safetensors files of a Hugging Face folder. They pass from file to
// file in small pieces, so a model of any size takes little memory.
class WeightExport {
 public:
  // Refuses a checkpoint of another architecture. A file has at most `shard_bytes` of weights,
  // unless one tensor is larger.
  WeightExport(const std::filesystem::path& checkpoint, config::Model model,
               const ExportChoice& choice, FloatFormat format, int64_t shard_bytes);

  int64_t shards() const { return std::ssize(shards_); }
  int64_t bytes() const { return bytes_; }

  // Shards are independent of each other, so ranks can share them out.
  void write_shard(int64_t index, const std::filesystem::path& folder) const;
  // Does nothing for a single shard.
  void write_index(const std::filesystem::path& folder) const;

 private:
  FloatFormat format_of(const HfPiece& piece) const;
  std::string name_of_shard(int64_t index) const;
  void write_piece(const HfPiece& piece, OutputFile& file, int64_t offset) const;

  SafetensorsFile checkpoint_;
  const HfFamily& family_;
  FloatFormat format_;
  std::vector<std::vector<HfPiece>> shards_;
  int64_t bytes_ = 0;
};

}  // namespace moiety
