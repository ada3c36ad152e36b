#include "launcher/data/sample_source.h"

#include "launcher/data/formats.h"
#include "launcher/data/packed_answers.h"
#include "launcher/data/token_windows.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

struct FileKind {
  bool has_prompts;
  bool is_text;

  bool operator==(const FileKind&) const = default;
  std::string name() const {
    return concat(has_prompts ? "prompts and answers as " : "", is_text ? "text" : "token ids");
  }
};

FileKind kind_of(const OpenFile& file) {
  if (const auto* rows = std::get_if<JsonRows>(&file)) return {true, rows->is_text()};
  return {false, std::get<0>(file)->is_text()};
}

void check_model_reads_bytes(const config::Source& settings, const config::Model& model) {
  if (!model.tokenizer().empty()) {
    const config::Source& usual = config::Source::default_instance();
    const auto option = [](const char* name, const std::string& value, const std::string& unset) {
      return value == unset ? "" : concat(" --", name, " '", value, "'");
    };
    refuse(
        settings.path(), " is text, but the model has a tokenizer, so it cannot train on bytes. ",
        "Tokenize it first: moiety-tokenize '", settings.path(), "' --tokenizer '",
        model.tokenizer(), "'", option("text-field", settings.text_field(), usual.text_field()),
        option("prompt-field", settings.prompt_field(), usual.prompt_field()), " --output tokens");
  }
  if (model.vocabulary() < kByteVocabulary) {
    refuse(settings.path(), " is text, which needs a vocabulary of at least ", kByteVocabulary,
           ", but model.vocabulary is ", model.vocabulary());
  }
}

}  // namespace

std::unique_ptr<SampleSource> open_source(const config::Source& settings, const config::Run& run) {
  const std::vector<std::filesystem::path> paths = files_named_by(settings.path());
  std::vector<std::unique_ptr<TokenSource>> runs;
  std::vector<JsonRows> rows;
  FileKind first{};
  for (const std::filesystem::path& path : paths) {
    OpenFile file = open_data_file(path, settings);
    const FileKind kind = kind_of(file);
    if (&path == &paths.front()) first = kind;
    if (kind != first) {
      refuse(settings.path(), " matches files of different kinds: ", paths.front().string(),
             " holds ", first.name(), ", and ", path.string(), " holds ", kind.name());
    }
    if (kind.is_text) check_model_reads_bytes(settings, run.model());
    if (kind.has_prompts) {
      rows.push_back(std::get<JsonRows>(std::move(file)));
    } else {
      runs.push_back(std::get<0>(std::move(file)));
    }
  }
  return first.has_prompts ? pack_answers(std::move(rows), settings, run)
                           : cut_into_windows(std::move(runs), settings, run);
}

}  // namespace moiety
