#include "launcher/generate/tokenizer.h"

#include <algorithm>

#include "launcher/data/token_source.h"
#include "launcher/generate/tokenize_tool.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

EncodedPrompts encode_as_bytes(const std::vector<std::string>& texts) {
  EncodedPrompts encoded{{}, kByteVocabulary, {kEndOfDocument}};
  for (const std::string& text : texts) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
    encoded.prompts.emplace_back(bytes, bytes + text.size());
  }
  return encoded;
}

EncodedPrompts encode_with_tool(const config::Model& model, const std::vector<std::string>& texts) {
  const nlohmann::json reply = ask_tokenize_tool(model.tokenizer(), {{"encode", texts}});
  EncodedPrompts encoded{reply.at("ids"),
                         std::min(reply.at("vocabulary").get<int32_t>(), model.vocabulary()),
                         {model.stop_tokens().begin(), model.stop_tokens().end()}};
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

EncodedPrompts encode_prompts(const config::Model& model, const std::vector<std::string>& texts) {
  EncodedPrompts encoded =
      model.tokenizer().empty() ? encode_as_bytes(texts) : encode_with_tool(model, texts);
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
    return ask_tokenize_tool(model.tokenizer(), {{"decode", continuations}, {"after", prompts}})
        .at("texts");
  }
  std::vector<std::string> texts(continuations.size());
  std::ranges::transform(continuations, texts.begin(), text_of_bytes);
  return texts;
}

}  // namespace moiety
