// From a prompt's text and files to what the model reads, and from its tokens back to text.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "launcher/config/config.pb.h"
#include "launcher/generate/generation.h"

namespace moiety {

struct EncodedPrompts {
  std::vector<Tokens> prompts;  // with marks for placeholders, if the model takes media
  int32_t vocabulary;           // the ids below this can be decoded
  Tokens stop_tokens;
};

// The ids that end a text, in generation and in an export.
Tokens stop_tokens_of(const config::Model& model, bool trained_on_bytes);

// Between text and a model's tokens: its bytes, or those of its tokenizer.json, for which each call
// runs moiety-tokenize.
EncodedPrompts encode_prompts(const config::Model& model, const std::vector<std::string>& texts);
// The valid UTF-8 that each continuation adds to its prompt.
std::vector<std::string> decode_continuations(const config::Model& model,
                                              const std::vector<Tokens>& prompts,
                                              const std::vector<Tokens>& continuations);

// With placeholders in place of marks, as in rows of data.
nlohmann::ordered_json spelled_ids(const Tokens& tokens);
// Without control characters, which would be commands to a terminal.
std::string printable(const std::string& text);

// A batch of one example. Each mark takes the next of the items that has its modality.
Batch prompt_with_items(const Tokens& prompt, std::vector<MediaItem> items,
                        const config::Model& model);
// The images, and then the clips.
std::vector<MediaItem> read_items(const std::vector<std::string>& images,
                                  const std::vector<std::string>& clips, const config::Run& run);
// Each prompt as a batch of one example. The images and the clips take the places of their marks,
// in order, from the first prompt to the last.
std::vector<Batch> prompts_with_media(const std::vector<Tokens>& prompts,
                                      const std::vector<std::string>& images,
                                      const std::vector<std::string>& clips,
                                      const config::Run& run);

}  // namespace moiety
