// The safetensors files of a Hugging Face folder: one, or several with an index.
#pragma once

#include <deque>
#include <map>

#include "model/hf/tensors.h"
#include "runtime/io/safetensors.h"

namespace moiety {

inline constexpr const char* kSingleWeightFile = "model.safetensors";
inline constexpr const char* kWeightIndexFile = "model.safetensors.index.json";

class WeightFiles {
 public:
  // Where a piece of one of our parameters is stored.
  struct Source : HfTensor {
    const SafetensorsFile* file = nullptr;  // null if the piece starts fresh
  };
  // Fills `run`, whose elements are `there` in the source's tensor.
  using Read = std::function<void(const Source&, const Slice& run, Range there)>;

  explicit WeightFiles(const std::filesystem::path& folder);

  const std::map<std::string, const SafetensorsFile*>& file_of() const { return file_of_; }

  // Takes the first of the piece's tensors that the folder has, without checking its shape. If
  // there is none, it refuses, or for a placeholder gives a source with no file.
  Source match(const HfPiece& piece);
  // Calls `read` for each run of the slice. False if no piece of its parameter was matched.
  bool fill(const Slice& slice, const Read& read) const;

 private:
  const SafetensorsFile& open(const std::filesystem::path& path);

  std::filesystem::path folder_;
  std::deque<SafetensorsFile> files_;
  std::map<std::string, const SafetensorsFile*> file_of_;
  std::map<std::string, std::vector<Source>> sources_;  // by our key
};

}  // namespace moiety
