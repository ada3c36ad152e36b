#include "launcher/generate/prompts.h"

#include <algorithm>

#include "launcher/data/example.h"
#include "launcher/data/token_source.h"
#include "launcher/media/reader.h"
#include "launcher/tokenizer/tokenize_tool.h"
#include "model/config/media_shape.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

// `prompts` are strings, or lists of ids and placeholders.
std::vector<Tokens> marked_tokens(const config::Model& model, const nlohmann::json& prompts) {
  RowFields fields;
  fields.examples = takes_media(model);
  std::vector<Tokens> tokens;
  for (const nlohmann::json& prompt : prompts)
    tokens.push_back(tokens_of(prompt, "prompt", fields));
  return tokens;
}

EncodedPrompts encode_as_bytes(const config::Model& model, const std::vector<std::string>& texts) {
  return {marked_tokens(model, texts), kByteVocabulary, stop_tokens_of(model, true)};
}

EncodedPrompts encode_with_tool(const config::Model& model, const std::vector<std::string>& texts) {
  const nlohmann::json reply = ask_tokenize_tool(
      model.tokenizer(), {{"encode", texts}, {"placeholders", takes_media(model)}});
  EncodedPrompts encoded{marked_tokens(model, reply.at("ids")),
                         std::min(reply.at("vocabulary").get<int32_t>(), model.vocabulary()),
                         stop_tokens_of(model, false)};
  if (encoded.stop_tokens.empty()) reply.at("stop_tokens").get_to(encoded.stop_tokens);
  return encoded;
}

// A model's bytes need not be valid UTF-8. Those that are not become U+FFFD.
std::string text_of_bytes(const Tokens& tokens) {
  const nlohmann::json bytes = std::string(tokens.begin(), tokens.end());
  return nlohmann::json::parse(
      bytes.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace

Tokens stop_tokens_of(const config::Model& model, bool trained_on_bytes) {
  Tokens stops(model.stop_tokens().begin(), model.stop_tokens().end());
  if (!trained_on_bytes || model.has_tokenizer()) return stops;
  // A family's own end token is an ordinary byte here.
  if (model.has_family()) stops.clear();
  std::erase(stops, kEndOfDocument);
  stops.insert(stops.begin(), kEndOfDocument);
  return stops;
}

EncodedPrompts encode_prompts(const config::Model& model, const std::vector<std::string>& texts) {
  EncodedPrompts encoded =
      model.tokenizer().empty() ? encode_as_bytes(model, texts) : encode_with_tool(model, texts);
  for (Tokens& prompt : encoded.prompts) {
    if (prompt.empty() && encoded.stop_tokens.empty()) refuse("--prompt has no tokens");
    // In training, a document begins after the end of the one before.
    if (prompt.empty()) prompt = {encoded.stop_tokens.front()};
    if (const int32_t largest = std::ranges::max(prompt); largest >= model.vocabulary()) {
      refuse("--prompt has the id ", largest, ", outside the model's vocabulary of ",
             model.vocabulary());
    }
  }
  return encoded;
}

std::vector<std::string> decode_continuations(const config::Model& model,
                                              const std::vector<Tokens>& prompts,
                                              const std::vector<Tokens>& continuations) {
  if (!model.tokenizer().empty()) {
    std::vector<Tokens> ends;
    for (const Tokens& prompt : prompts) {
      ends.emplace_back(std::find_if(prompt.rbegin(), prompt.rend(), is_mark).base(), prompt.end());
    }
    return ask_tokenize_tool(model.tokenizer(), {{"decode", continuations}, {"after", ends}})
        .at("texts");
  }
  std::vector<std::string> texts(continuations.size());
  std::ranges::transform(continuations, texts.begin(), text_of_bytes);
  return texts;
}

nlohmann::ordered_json spelled_ids(const Tokens& tokens) {
  nlohmann::ordered_json list = tokens;
  for (auto& entry : list) {
    const auto* names = std::ranges::find(kMediaNames, entry.get<int32_t>(), &MediaNames::mark);
    if (names != kMediaNames.end()) entry = names->placeholder;
  }
  return list;
}

std::string printable(const std::string& text) {
  std::string result;
  for (const char letter : text) {
    const bool control =
        (letter >= 0 && letter < ' ' && letter != '\n' && letter != '\t') || letter == 0x7f;
    result += control ? "\uFFFD" : std::string(1, letter);
  }
  return result;
}

Batch prompt_with_items(const Tokens& prompt, std::vector<MediaItem> items,
                        const config::Model& model) {
  auto unplaced = items.begin();
  for (const int32_t token : prompt) {
    if (!is_mark(token)) continue;
    const Modality modality = std::ranges::find(kMediaNames, token, &MediaNames::mark)->modality;
    const auto next = std::ranges::find(unplaced, items.end(), modality, &MediaItem::modality);
    require(next != items.end(), "a prompt has a placeholder with no item");
    std::rotate(unplaced++, next, next + 1);
  }
  require(unplaced == items.end(), "a prompt has an item with no placeholder");
  JsonRow row;
  row.tokens = prompt;
  row.prompt_length = std::ssize(prompt);
  return example_of(row, std::move(items), model);
}

std::vector<MediaItem> read_items(const std::vector<std::string>& images,
                                  const std::vector<std::string>& clips, const config::Run& run) {
  Tokens marks(images.size(), kMediaNames[0].mark);
  marks.resize(images.size() + clips.size(), kMediaNames[1].mark);
  return prompts_with_media({marks}, images, clips, run).front().media;
}

std::vector<Batch> prompts_with_media(const std::vector<Tokens>& prompts,
                                      const std::vector<std::string>& images,
                                      const std::vector<std::string>& clips,
                                      const config::Run& run) {
  const MediaReader reader(run.model(), run.data().media());
  for (const std::string& path : images) reader.check_modality({Modality::kImage, path});
  for (const std::string& path : clips) reader.check_modality({Modality::kAudio, path});
  Tokens all;
  for (const Tokens& prompt : prompts) all.insert(all.end(), prompt.begin(), prompt.end());
  const std::vector<MediaFile> files =
      files_for_marks(all, {images, clips}, {"--image", "--audio"});
  auto file = files.begin();
  std::vector<Batch> batches;
  for (const Tokens& prompt : prompts) {
    std::vector<MediaItem> items;
    for (const int32_t token : prompt) {
      if (is_mark(token)) items.push_back(reader.read(*file++));
    }
    batches.push_back(prompt_with_items(prompt, std::move(items), run.model()));
  }
  return batches;
}

}  // namespace moiety
