// The token that stands for an image's features in transformers' llava.
#pragma once

#include <filesystem>

#include "model/config/architecture.pb.h"

namespace moiety {

struct ImageToken {
  int32_t id;
  std::string text;  // empty if the model has no tokenizer
};

// One that has a row in the embedding, and that no text or chat template gives: "<image>" if it
// can be. Its id is -1 if there is none. `tokenizer` is the run's folder for that.
ImageToken choose_image_token(const std::filesystem::path& tokenizer, bool reads_bytes,
                              const config::Model& model);

// Tells the tokenizer in an export's folder, and has its chat template take messages with images.
void declare_image_token(const std::filesystem::path& folder, const ImageToken& token);

}  // namespace moiety
