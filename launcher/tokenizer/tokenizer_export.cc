#include "launcher/tokenizer/tokenizer_export.h"

#include "launcher/tokenizer/sentencepiece_file.h"
#include "launcher/tokenizer/tokenize_tool.h"
#include "launcher/tokenizer/tokenizer_files.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kPlainTokenizerClass = "PreTrainedTokenizerFast";

// A file that needs no change keeps its bytes.
void update_settings(const fs::path& path, const json& changes) {
  const json before = optional_settings(path);
  json after = before;
  after.update(changes);
  if (after != before) write_atomically(path, after.dump(2) + "\n");
}

// The first step that passes the test, or null. `part` is a step of tokenizer.json, or a sequence.
json find_step(const json& part, bool (*test)(const json&)) {
  if (!part.is_object()) return {};
  for (const char* key : {"processors", "normalizers", "pretokenizers"}) {
    for (const json& step : part.value(key, json())) {
      if (step.is_object() && test(step)) return step;
    }
  }
  return test(part) ? part : json();
}

// The token that the step puts before a text, or "".
std::string start_token_of(const json& step) {
  for (const char* place : {"/single/0/SpecialToken/id", "/cls/0"}) {
    if (const json::json_pointer path(place); step.contains(path)) return token_text(step[path]);
  }
  return "";
}

bool puts_space(const json& step) {
  return step.contains("prepend") ||
         (step.contains("replacement") && step.value("prepend_scheme", json()) != "never" &&
          step.value("add_prefix_space", json()) != false);
}

class TokenizerExport {
 public:
  TokenizerExport(fs::path folder, const HfFamily& family)
      : folder_(std::move(folder)),
        family_(family),
        settings_(optional_settings(folder_ / "tokenizer_config.json")) {}

  // transformers chooses a tokenizer's class by the model's family too, and some classes overrule
  // tokenizer.json. So under another family, the tool spells out what the source's class did.
  void keep_ids_of(const fs::path& source, bool transformers_only) {
    const json source_family = optional_settings(source / "config.json")["model_type"];
    if (source_family == family_.name) return;
    const json declared = settings_["tokenizer_class"];
    if (declared.is_null()) changes_["tokenizer_class"] = kPlainTokenizerClass;
    const bool is_plain = declared.is_null() || declared == kPlainTokenizerClass;
    if (has_byte_tokenizer(folder_) ||
        (is_plain && source_family.is_null() && family_.name != "qwen2")) {
      return;
    }
    json reply;
    try {
      reply = ask_tokenize_tool(source, {{"family", family_.name}});
    } catch (const InputError& error) {
      notes_.push_back(concat("the tokenizer is copied unchecked: ", error.what()));
      return;
    }
    if (reply.contains("problem")) {
      if (!transformers_only) {
        refuse(reply["problem"].get<std::string>(),
               ". --transformers-only exports it all the same");
      }
      notes_.push_back(reply["problem"]);
    }
    if (reply.contains("tokenizer")) {
      write_atomically(folder_ / "tokenizer.json", reply["tokenizer"].dump());
      changes_.update(reply["settings"]);
    }
  }

  // llama.cpp takes one end token, from here.
  void declare_end_token(const Vocabulary& vocabulary, int32_t id) {
    const std::string text = vocabulary.text_of(id);
    if (text.empty()) return;
    if (token_text(settings_["eos_token"]) != text) changes_["eos_token"] = text;
    const fs::path older = folder_ / "special_tokens_map.json";
    if (const std::string other = token_text(optional_settings(older)["eos_token"]);
        !other.empty() && other != text) {
      update_settings(older, {{"eos_token", text}});
    }
  }

  // llama.cpp reads these settings, where transformers follows tokenizer.json.
  void prepare_for_llama_cpp(Vocabulary& vocabulary) {
    const bool is_bytes = has_byte_tokenizer(folder_);
    const bool has_pieces = is_bytes || tokenizer_kind(folder_) == TokenizerKind::kSentencePiece;
    const std::string start =
        start_token_of(find_step(vocabulary.file["post_processor"],
                                 [](const json& step) { return !start_token_of(step).empty(); }));
    const bool lacks_start = !start.empty() && token_text(settings_["bos_token"]).empty();
    if (lacks_start) changes_.emplace("bos_token", start);
    if (has_pieces || lacks_start || settings_.contains("add_bos_token")) {
      changes_["add_bos_token"] = !start.empty();
    }
    if (!has_pieces || fs::exists(folder_ / "tokenizer.model")) return;
    if (!family_.converts_with(TokenizerKind::kSentencePiece)) {
      if (is_bytes)
        notes_.push_back(concat("llama.cpp converts no ", family_.name, " that reads bytes"));
      return;
    }
    write_atomically(folder_ / "tokenizer.model",
                     is_bytes ? sentencepiece_file_of_bytes() : sentencepiece_file(vocabulary));
    if (find_step(vocabulary.file["normalizer"], puts_space).is_null() &&
        find_step(vocabulary.file["pre_tokenizer"], puts_space).is_null()) {
      changes_["add_prefix_space"] = false;
    }
  }

  std::vector<std::string> finish() const {
    update_settings(folder_ / "tokenizer_config.json", changes_);
    return notes_;
  }

 private:
  fs::path folder_;
  const HfFamily& family_;
  json settings_;
  json changes_ = json::object();
  std::vector<std::string> notes_;
};

}  // namespace

std::vector<std::string> settle_exported_tokenizer(const fs::path& source, const fs::path& folder,
                                                   const config::Model& model,
                                                   const HfFamily& family, bool transformers_only) {
  const auto& stops = model.stop_tokens();
  // If this file exists, transformers and vLLM take the end tokens from it.
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path) && !stops.empty()) {
    update_settings(path, {{"eos_token_id", stops.size() == 1 ? json(stops[0]) : json(stops)}});
  }
  if (!fs::exists(folder / "tokenizer.json")) return {};
  TokenizerExport files(folder, family);
  files.keep_ids_of(source, transformers_only);
  Vocabulary vocabulary(folder);
  if (!stops.empty()) files.declare_end_token(vocabulary, stops[0]);
  files.prepare_for_llama_cpp(vocabulary);
  return files.finish();
}

}  // namespace moiety
