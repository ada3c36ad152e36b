#include "launcher/tokenizer/image_token.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "launcher/tokenizer/tokenizer_files.h"
#include "launcher/tokenizer/vocabulary.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUsualImageToken = "<image>";
constexpr const char* kChatTemplateFile = "chat_template.jinja";

// Goes before a template for text, and joins the parts of each message as moiety-tokenize does.
constexpr const char* kJoinParts = R"({%- set joined = namespace(messages=[], text='') %}
{%- for message in messages %}
  {%- if message.content is sequence and message.content is not string and message.role != 'tool' %}
    {%- set joined.text = '' %}
    {%- for part in message.content %}
      {%- set joined.text = joined.text + (part.text if part.type == 'text' else TOKEN + '\n') %}
    {%- endfor %}
    {%- set joined.messages = joined.messages + [dict(message, content=joined.text)] %}
  {%- else %}
    {%- set joined.messages = joined.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = joined.messages -%}
)";

// Empty if there is none, or several.
std::string chat_template_in(const fs::path& folder) {
  if (fs::exists(folder / kChatTemplateFile)) return read_small_file(folder / kChatTemplateFile);
  const nlohmann::json declared =
      optional_settings(folder / "tokenizer_config.json")["chat_template"];
  return declared.is_string() ? declared.get<std::string>() : "";
}

}  // namespace

ImageToken choose_image_token(const fs::path& tokenizer, bool reads_bytes,
                              const config::Model& model) {
  if (reads_bytes) return {kImageByte, kUsualImageToken};
  if (!fs::exists(tokenizer / "tokenizer.json")) return {model.vocabulary() - 1, ""};
  const Vocabulary vocabulary(tokenizer);
  auto next = static_cast<int32_t>(vocabulary.pieces.size());
  for (const auto& [text, token] : vocabulary.added) {
    if (text == kUsualImageToken && token.id < model.vocabulary()) return {token.id, text};
    next = std::max(next, token.id + 1);
  }
  if (next < model.vocabulary()) return {next, kUsualImageToken};
  std::string in_use = chat_template_in(tokenizer);
  for (const auto settings = optional_settings(tokenizer / "tokenizer_config.json");
       const auto& [key, value] : settings.items()) {
    if (key.ends_with("_token")) in_use += token_text(value);
  }
  ImageToken last{-1, ""};
  for (const auto& [text, token] : vocabulary.added) {
    if (token.special && token.id > last.id && token.id < model.vocabulary() &&
        !absl::StrContains(in_use, text) && !absl::c_linear_search(model.stop_tokens(), token.id)) {
      last = {token.id, text};
    }
  }
  return last;
}

void declare_image_token(const fs::path& folder, const ImageToken& token) {
  nlohmann::json settings = optional_settings(folder / "tokenizer_config.json");
  settings["image_token"] = token.text;
  if (const std::string source = chat_template_in(folder);
      !source.empty() && !absl::StrContains(source, "image")) {
    write_atomically(
        folder / kChatTemplateFile,
        absl::StrReplaceAll(kJoinParts, {{"TOKEN", nlohmann::json(token.text).dump()}}) + source);
    settings.erase("chat_template");
  }
  write_atomically(folder / "tokenizer_config.json", settings.dump(2) + "\n");
}

}  // namespace moiety
