#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launcher/commands/command.h"
#include "launcher/data/token_source.h"
#include "launcher/generate/generation.h"
#include "launcher/job/stored_run.h"

namespace moiety {
namespace {

Tokens tokens_of_text(const std::string& text) {
  if (text.empty()) return {kEndOfDocument};
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  return {bytes, bytes + text.size()};
}

Tokens tokens_of_ids(const std::string& list, int32_t vocabulary) {
  Tokens tokens;
  for (const auto word : absl::StrSplit(list, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(word, &id) || id < 0 || id >= vocabulary) {
      refuse("--prompt-ids: ", word, " is not an id from 0 to ", vocabulary - 1);
    }
    tokens.push_back(id);
  }
  if (tokens.empty()) refuse("--prompt-ids needs at least one id");
  return tokens;
}

// A model's bytes need not be valid UTF-8. Those that are not become U+FFFD.
std::string text_of(const Tokens& tokens) {
  const nlohmann::json bytes = std::string(tokens.begin(), tokens.end());
  return nlohmann::json::parse(
      bytes.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

// Control characters would be commands to a terminal.
std::string printable(const std::string& text) {
  std::string result;
  for (const char letter : text) {
    const bool control =
        (letter >= 0 && letter < ' ' && letter != '\n' && letter != '\t') || letter == 0x7f;
    result += control ? "\uFFFD" : std::string(1, letter);
  }
  return result;
}

struct Request {
  std::vector<std::string> texts;  // empty if the prompts are ids
  std::vector<Tokens> prompts;
  GenerationOptions options;

  void read_options(const Arguments& arguments) {
    if (arguments.has("prompt") == arguments.has("prompt-ids")) {
      refuse("give either --prompt TEXT or --prompt-ids IDS");
    }
    options.sampling = {arguments.number("temperature", 0.8, 0, 1000),
                        arguments.number("top-p", 0.95, 0, 1)};
    options.max_tokens = arguments.integer("max-tokens", 200, 1, 1 << 20);
    options.seed = arguments.integer("seed", 1, 0, INT64_MAX);
  }

  void read_prompts(const Arguments& arguments, const StoredRun& stored) {
    options.vocabulary = stored.run.model().vocabulary();
    for (const std::string& list : arguments.all("prompt-ids")) {
      prompts.push_back(tokens_of_ids(list, options.vocabulary));
    }
    texts = arguments.all("prompt");
    if (texts.empty()) return;
    if (!stored.manifest.byte_tokens() && options.vocabulary != kByteVocabulary) {
      refuse("this model was trained on token ids, not on text. Use --prompt-ids");
    }
    for (const std::string& text : texts) prompts.push_back(tokens_of_text(text));
    options.vocabulary = kByteVocabulary;
    options.stop_tokens = {kEndOfDocument};
  }

  std::string plain_answer(size_t index, const Tokens& continuation) const {
    Tokens whole = texts.empty() || !texts[index].empty() ? prompts[index] : Tokens();
    whole.insert(whole.end(), continuation.begin(), continuation.end());
    return texts.empty() ? absl::StrJoin(whole, ",") : printable(text_of(whole));
  }

  std::string json_answer(size_t index, const Tokens& continuation) const {
    nlohmann::ordered_json line{{"prompt_ids", prompts[index]}, {"ids", continuation}};
    if (!texts.empty()) line.update({{"prompt", texts[index]}, {"text", text_of(continuation)}});
    return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
};

void run_generate(World& world, const Arguments& arguments) {
  Request request;
  world.together("reading the options", [&] { request.read_options(arguments); });
  const StoredRun stored(world, arguments.operand(0), arguments.overrides());
  world.together("reading the prompts", [&] { request.read_prompts(arguments, stored); });
  const std::vector<Tokens> results = generate(*stored.model, request.prompts, request.options);
  for (size_t index = 0; index < results.size(); ++index) {
    if (arguments.has("json")) {
      std::cout << request.json_answer(index, results[index]) << std::endl;
    } else {
      std::cout << (index > 0 ? "---\n" : "") << request.plain_answer(index, results[index])
                << std::endl;
    }
  }
}

}  // namespace

Command generate_command() {
  return {
      "generate",
      {"RUN"},
      "Continue prompts with a run's model.",
      "RUN is a run's output folder; its newest checkpoint is used. Several prompts run as one\n"
      "batch. Each key=value overrides the run's configuration, such as device=CPU.",
      {{"prompt", "TEXT", "text to continue; may be given several times"},
       {"prompt-ids", "IDS", "or token ids, separated by commas; the answer is then ids too"},
       {"max-tokens", "N", "the most tokens to add to each prompt (200)"},
       {"temperature", "T", "0 always takes the likeliest token (0.8)"},
       {"top-p", "P", "draw from the likeliest tokens that have this probability (0.95)"},
       {"seed", "N", "fixes the random draws (1)"},
       {"json", nullptr, "print a line of JSON for each prompt"}},
      run_generate};
}

}  // namespace moiety
