#include <unistd.h>

#include <iostream>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "launcher/commands/command.h"
#include "launcher/data/row_length.h"
#include "launcher/generate/conversation.h"
#include "launcher/generate/prompts.h"
#include "launcher/job/stored_run.h"
#include "model/config/attention.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

constexpr int64_t kUsualContext = 8192;

ChatSettings chat_settings(const Arguments& arguments, const config::Model& model) {
  ChatSettings settings(model);
  Sampling& sampling = settings.sampling;
  for (const char* option : {"temperature", "top-p", "top-k", "min-p"}) {
    settings.draws = settings.draws || arguments.has(option);
  }
  sampling.temperature = arguments.number("temperature", sampling.temperature, 0, 1000);
  sampling.top_p = arguments.number("top-p", sampling.top_p, 0, 1);
  sampling.top_k = arguments.integer("top-k", sampling.top_k, 0, INT32_MAX);
  sampling.min_p = arguments.number("min-p", sampling.min_p, 0, 1);
  settings.repetition_penalty =
      arguments.number("repetition-penalty", settings.repetition_penalty, 0.01, 100);
  settings.max_tokens = arguments.integer("max-tokens", settings.max_tokens, 1, 1 << 20);
  if (!settings.ignored.empty()) {
    std::cerr << "note: chat does without these settings of generation_config.json: "
              << absl::StrJoin(settings.ignored, ", ") << "\n";
  }
  return settings;
}

std::string template_variables(const Arguments& arguments) {
  std::string variables(without_byte_order_mark(arguments.text("template-settings", "{}")));
  if (!nlohmann::json::parse(variables, nullptr, false).is_object()) {
    refuse(R"(--template-settings needs a JSON object, such as '{"enable_thinking": false}')");
  }
  return variables;
}

// A line, or several of which all but the last end in a backslash. Empty at the end of the input.
std::optional<std::string> read_message(bool is_typed) {
  std::string message;
  for (std::string line;;) {
    if (is_typed) std::cerr << (message.empty() ? "> " : "  ");
    if (!std::getline(std::cin, line)) break;
    if (line.ends_with('\r')) line.pop_back();
    message += without_byte_order_mark(line);
    if (!line.ends_with('\\')) return message;
    message.back() = '\n';
  }
  if (is_typed) std::cerr << "\n";
  return message.empty() ? std::nullopt : std::optional(message);
}

void show_answer(Conversation& conversation, const std::string& question, bool as_json) {
  const ChatAnswer answer = conversation.answer(question, [&](const std::string& text) {
    if (!as_json) std::cout << printable(text) << std::flush;
  });
  if (as_json) {
    std::cout << nlohmann::ordered_json{{"text", answer.text},
                                        {"ids", answer.tokens},
                                        {"prompt_ids", spelled_ids(answer.prompt)},
                                        {"cached", answer.cached}};
  }
  std::cout << std::endl;
  if (answer.end == ChatAnswer::End::kStopToken) return;
  std::cerr << "note: the answer was cut short, since "
            << (answer.end == ChatAnswer::End::kContext ? "the context is full (--context)\n"
                                                        : "it reached --max-tokens\n");
}

// A person can try again after a refusal, but the rest of a pipe would make no sense.
void talk(Conversation& conversation, Transcript& transcript, bool as_json) {
  const bool is_typed = isatty(STDIN_FILENO) == 1;
  if (is_typed) std::cerr << "/new starts another conversation, and /exit or Ctrl-D ends.\n";
  while (const std::optional<std::string> message = read_message(is_typed)) {
    const auto bare = absl::StripAsciiWhitespace(*message);
    if (bare == "/exit") return;
    if (bare == "/new") transcript.restart();
    if (bare == "/new" || bare.empty()) continue;
    try {
      show_answer(conversation, *message, as_json);
    } catch (const InputError& error) {
      if (!is_typed) throw;
      std::cerr << error.what() << "\n";
    }
  }
}

void run_chat(World& world, const Arguments& arguments) {
  const StoredModel stored(world, arguments.operand(0), arguments.overrides());
  const config::Model& model = stored.run.model();
  const std::vector<std::string> images = arguments.all("image");
  const std::vector<std::string> clips = arguments.all("audio");
  int64_t context = 0;
  uint64_t seed = 0;
  std::optional<ChatSettings> settings;
  std::optional<Transcript> transcript;
  world.together("reading the chat template", [&] {
    context = arguments.integer("context", smaller(context_of(model), kUsualContext), 2, 1 << 20);
    seed = arguments.integer("seed", 1, 0, INT64_MAX);
    if (!model.has_tokenizer() || !model.heads().language()) {
      refuse("this model has no tokenizer with a chat template, or writes no text. Give ",
             "model.tokenizer=FOLDER, or use moiety generate");
    }
    if (!world.leads()) return;
    settings = chat_settings(arguments, model);
    transcript.emplace(model, template_variables(arguments), read_items(images, clips, stored.run));
    if (arguments.has("system")) transcript->add("system", arguments.text("system", ""));
  });
  const StoredRun loaded(
      world, stored,
      Purpose::generation(1, context, 0).with({std::ssize(images), std::ssize(clips)}));
  // The other ranks wait for as long as the user thinks.
  world.set_timeout_s(std::numeric_limits<double>::infinity());
  std::string refusal;
  if (settings && transcript) {
    Conversation conversation(*loaded.model, *transcript, *settings, context, seed);
    try {
      talk(conversation, *transcript, arguments.has("json"));
    } catch (const InputError& error) {
      refusal = error.what();
    }
    conversation.finish();
  } else {
    serve_conversation(*loaded.model);
  }
  world.together("chatting", [&] {
    if (!refusal.empty()) refuse(refusal);
  });
}

}  // namespace

extern const Command kChatCommand{
    .name = "chat",
    .operands = {"RUN"},
    .summary = "Talk to a model through its chat template.",
    .details =
        "RUN is a run's folder, a checkpoint's or a Hugging Face folder. Each line of the input "
        "is\n"
        "a message, and goes on if it ends in a backslash. /new starts another conversation.\n"
        "Sampling follows the model's generation_config.json, unless an option says otherwise.",
    .options = {{"system", "TEXT", "the system prompt (the template's own)"},
                {"image", "FILE", "goes with the first message; may be given several times"},
                {"audio", "FILE", "the same for a clip"},
                {"max-tokens", "N", "the most tokens in an answer (max_new_tokens, or 2048)"},
                {"context", "N", "the most tokens in a conversation (the model's, up to 8192)"},
                {"temperature", "T", "0 always takes the likeliest token"},
                {"top-k", "K", "draw from the K likeliest tokens; 0 for all"},
                {"top-p", "P", "draw from the likeliest tokens that have this probability"},
                {"min-p", "P", "draw from tokens with this share of the likeliest's probability"},
                {"repetition-penalty", "R", "above 1, tokens of the conversation are less likely"},
                {"seed", "N", "fixes the random draws (1)"},
                {"template-settings", "JSON", "variables for the template, as a JSON object"},
                {"json", nullptr, "print a line of JSON for each answer"}},
    .run = run_chat};

}  // namespace moiety
