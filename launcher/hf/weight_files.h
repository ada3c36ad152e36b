// The safetensors files of a Hugging Face folder: one, or several with an index.
#pragma once

#include <deque>
#include <map>

#include "runtime/io/safetensors.h"

namespace moiety {

inline constexpr const char* kSingleWeightFile = "model.safetensors";
inline constexpr const char* kWeightIndexFile = "model.safetensors.index.json";

class WeightFiles {
 public:
  explicit WeightFiles(const std::filesystem::path& folder);

  const std::map<std::string, const SafetensorsFile*>& file_of() const { return file_of_; }

 private:
  const SafetensorsFile& open(const std::filesystem::path& path);

  std::deque<SafetensorsFile> files_;
  std::map<std::string, const SafetensorsFile*> file_of_;
};

}  // namespace moiety
