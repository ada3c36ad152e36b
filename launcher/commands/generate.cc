#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launcher/commands/command.h"
#include "launcher/data/json_row.h"
#include "launcher/data/token_source.h"
#include "launcher/generate/prompts.h"
#include "launcher/job/stored_run.h"

namespace moiety {
namespace {

Tokens tokens_of_ids(const std::string& list, int32_t vocabulary) {
  Tokens tokens;
  for (const auto word : absl::StrSplit(list, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    const auto* names = std::ranges::find(kMediaNames, std::string(word), &MediaNames::placeholder);
    if (names != kMediaNames.end()) {
      tokens.push_back(names->mark);
      continue;
    }
    int32_t id = 0;
    if (!absl::SimpleAtoi(word, &id) || id < 0 || id >= vocabulary) {
      refuse("--prompt-ids: ", word, " is not an id from 0 to ", vocabulary - 1);
    }
    tokens.push_back(id);
  }
  if (tokens.empty()) refuse("--prompt-ids needs at least one id");
  return tokens;
}

int64_t likeliest_label(const HeadAnswer& answer) {
  return std::ranges::max_element(answer.probabilities) - answer.probabilities.begin();
}

std::string head_lines(const HeadAnswer& answer) {
  std::string lines;
  if (!answer.probabilities.empty()) {
    const int64_t label = likeliest_label(answer);
    lines += concat("\nlabel: ", label, " (probability ", answer.probabilities[label], ")");
  }
  if (!answer.action.empty()) lines += "\naction: " + absl::StrJoin(answer.action, ", ");
  return lines;
}

struct Request {
  std::vector<std::string> texts;  // empty if the prompts are ids
  std::vector<Tokens> prompts;
  std::vector<Tokens> continuations;
  std::vector<std::string> continued_texts;
  std::vector<HeadAnswer> heads;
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

  void read_prompts(const Arguments& arguments, const StoredModel& stored) {
    const config::Model& model = stored.run.model();
    options.vocabulary = model.vocabulary();
    options.stop_tokens = stop_tokens_of(model, stored.manifest.byte_tokens());
    for (const std::string& list : arguments.all("prompt-ids")) {
      prompts.push_back(tokens_of_ids(list, options.vocabulary));
    }
    texts = arguments.all("prompt");
    if (texts.empty()) return;
    const bool reads_bytes = stored.manifest.byte_tokens() || model.vocabulary() == kByteVocabulary;
    if (!reads_bytes && model.tokenizer().empty()) {
      refuse("this model was trained on token ids, and has no tokenizer. Give ",
             "model.tokenizer=FOLDER, or use --prompt-ids");
    }
    EncodedPrompts encoded = encode_prompts(model, texts);
    prompts = std::move(encoded.prompts);
    options.vocabulary = encoded.vocabulary;
    options.stop_tokens = std::move(encoded.stop_tokens);
  }

  std::string whole_text(size_t index) const {
    if (!texts.empty()) return printable(texts[index] + continued_texts[index]);
    Tokens whole = prompts[index];
    whole.insert(whole.end(), continuations[index].begin(), continuations[index].end());
    std::vector<std::string> words;
    for (const auto& id : spelled_ids(whole)) {
      words.push_back(id.is_string() ? id.get<std::string>() : id.dump());
    }
    return absl::StrJoin(words, ",");
  }

  std::string json_answer(size_t index) const {
    nlohmann::ordered_json line{{"prompt_ids", spelled_ids(prompts[index])},
                                {"ids", continuations[index]}};
    if (!texts.empty()) line.update({{"prompt", texts[index]}, {"text", continued_texts[index]}});
    const HeadAnswer& answer = heads[index];
    if (!answer.probabilities.empty()) {
      line.update({{"label", likeliest_label(answer)}, {"probabilities", answer.probabilities}});
    }
    if (!answer.action.empty()) line["action"] = answer.action;
    return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
};

void run_generate(World& world, const Arguments& arguments) {
  Request request;
  world.together("reading the options", [&] { request.read_options(arguments); });
  const StoredModel stored(world, arguments.operand(0), arguments.overrides());
  std::vector<Batch> prompts;
  world.together("reading the prompts", [&] {
    if (!world.leads()) return;
    request.read_prompts(arguments, stored);
    prompts = prompts_with_media(request.prompts, arguments.all("image"), arguments.all("audio"),
                                 stored.run);
  });
  int64_t longest = 1;
  for (const Batch& prompt : prompts) longest = larger(longest, std::ssize(prompt.tokens));
  // A maximum over the ranks, of which only the leader has the prompts.
  const auto of_leader = [&](int64_t count) {
    return -world.minimum(-count, "reading the prompts");
  };
  const int64_t count = of_leader(std::ssize(prompts));
  const ItemCounts items{divide_up(std::ssize(arguments.all("image")), larger(1, count)),
                         divide_up(std::ssize(arguments.all("audio")), larger(1, count))};
  const StoredRun loaded(
      world, stored,
      Purpose::generation(count, of_leader(longest), request.options.max_tokens).with(items));
  const config::OutputHeads& heads = stored.run.model().heads();
  request.heads = heads.classes() > 0 || heads.actions() > 0
                      ? ask_heads(*loaded.model, prompts)
                      : std::vector<HeadAnswer>(prompts.size());
  request.continuations = heads.language() ? generate(*loaded.model, prompts, request.options)
                                           : std::vector<Tokens>(prompts.size());
  world.together("decoding the answers", [&] {
    if (request.texts.empty()) return;
    request.continued_texts =
        decode_continuations(stored.run.model(), request.prompts, request.continuations);
  });
  for (size_t index = 0; index < request.continuations.size(); ++index) {
    if (arguments.has("json")) {
      std::cout << request.json_answer(index) << std::endl;
    } else {
      std::cout << (index > 0 ? "---\n" : "") << request.whole_text(index)
                << head_lines(request.heads[index]) << std::endl;
    }
  }
}

}  // namespace

extern const Command kGenerateCommand{
    .name = "generate",
    .operands = {"RUN"},
    .summary = "Continue prompts with a run's model.",
    .details =
        "RUN is a run's output folder; its newest checkpoint is used. Several prompts run as one\n"
        "batch. Each key=value overrides the run's configuration, such as device=CPU.\n"
        "A classifier or an action head adds its answer to each prompt.",
    .options = {{"prompt", "TEXT", "text to continue; may be given several times"},
                {"prompt-ids", "IDS",
                 "or token ids, separated by commas; the answer is then ids too"},
                {"image", "FILE", "takes the place of the next <image> in the prompts"},
                {"audio", "FILE", "takes the place of the next <audio> in the prompts"},
                {"max-tokens", "N", "the most tokens to add to each prompt (200)"},
                {"temperature", "T", "0 always takes the likeliest token (0.8)"},
                {"top-p", "P", "draw from the likeliest tokens that have this probability (0.95)"},
                {"seed", "N", "fixes the random draws (1)"},
                {"json", nullptr, "print a line of JSON for each prompt"}},
    .run = run_generate};

}  // namespace moiety
