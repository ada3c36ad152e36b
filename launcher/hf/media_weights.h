// A checkpoint's encoders, connectors and further heads, as an export holds them.
#pragma once

#include <set>

#include "launcher/hf/weight_export.h"
#include "model/hf/media_export.h"

namespace moiety {

class MediaWeights {
 public:
  // `model` is resolved, and must outlive this.
  MediaWeights(const std::filesystem::path& checkpoint, const config::Model& model);

  // The checkpoint's tensors that are not the decoder's.
  const std::set<std::string>& keys() const { return keys_; }

  // These take their tensors from what is left. This one is for a decoder of that family.
  ComputedTensors take_llava_tensors(const std::string& family);
  // Writes each encoder that transformers has as a folder of its own, and all the rest under our
  // names. Returns the folders' names.
  std::vector<std::string> write_apart(const std::filesystem::path& folder, FloatFormat format);

 private:
  ComputedTensor ours(const std::string& key);
  ComputedTensors take_encoder(const MediaShape& shape);

  const config::Model& model_;
  SafetensorsFile checkpoint_;
  std::set<std::string> keys_;
  std::map<std::string, Shape> left_;
};

}  // namespace moiety
