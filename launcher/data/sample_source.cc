#include "launcher/data/sample_source.h"

#include "launcher/data/example_rows.h"
#include "launcher/data/formats.h"
#include "launcher/data/oversampler.h"
#include "launcher/data/packed_answers.h"
#include "launcher/data/preparation.h"
#include "launcher/data/token_windows.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

struct FileKind {
  size_t form;  // the index in OpenFile
  bool is_text;

  bool operator==(const FileKind&) const = default;
  std::string name() const {
    return concat(std::array{"", "prompts and answers as ", "examples as "}.at(form),
                  is_text ? "text" : "token ids");
  }
};

FileKind kind_of(const OpenFile& file) {
  if (const auto* rows = std::get_if<JsonRows>(&file)) return {file.index(), rows->is_text()};
  if (const auto* rows = std::get_if<std::unique_ptr<RowFile>>(&file))
    return {file.index(), (*rows)->is_text()};
  return {file.index(), std::get<0>(file)->is_text()};
}

RowFields fields_of(const config::Source& settings, const config::Run& run) {
  const config::OutputHeads& heads = run.model().heads();
  RowFields fields{settings.text_field(), settings.prompt_field()};
  fields.label = heads.classes() > 0 || Oversampler::reads_labels(run.data().oversample());
  fields.action = heads.actions() > 0;
  fields.examples = takes_media(run.model()) || fields.label || fields.action;
  fields.media_tokens = {settings.has_image_token() ? settings.image_token() : -1,
                         settings.has_audio_token() ? settings.audio_token() : -1};
  return fields;
}

void check_model_reads_bytes(const config::Source& settings, const config::Model& model,
                             bool has_examples) {
  if (!model.tokenizer().empty()) {
    const config::Source& usual = config::Source::default_instance();
    const auto option = [](const char* name, const std::string& value, const std::string& unset) {
      return value == unset ? "" : concat(" --", name, " '", value, "'");
    };
    refuse(settings.path(),
           " is text, but the model has a tokenizer, so it cannot train on bytes. ",
           "Tokenize it first: moiety-tokenize '", settings.path(), "' --tokenizer '",
           model.tokenizer(), "'", option("text-field", settings.text_field(), usual.text_field()),
           option("prompt-field", settings.prompt_field(), usual.prompt_field()),
           has_examples ? " --rows" : "", " --output tokens");
  }
  if (model.vocabulary() < kByteVocabulary) {
    refuse(settings.path(), " is text, which needs a vocabulary of at least ", kByteVocabulary,
           ", but model.vocabulary is ", model.vocabulary());
  }
}

}  // namespace

std::unique_ptr<SampleSource> open_source(const config::Source& settings, const config::Run& run,
                                          const Preparation& preparation) {
  const std::vector<std::filesystem::path> paths = files_named_by(settings.path());
  std::vector<std::unique_ptr<TokenSource>> runs;
  std::vector<JsonRows> rows;
  std::vector<std::unique_ptr<RowFile>> examples;
  FileKind first{};
  for (const std::filesystem::path& path : paths) {
    OpenFile file = open_data_file(path, settings, fields_of(settings, run));
    const FileKind kind = kind_of(file);
    if (&path == &paths.front()) first = kind;
    if (kind != first) {
      refuse(settings.path(), " matches files of different kinds: ", paths.front().string(),
             " holds ", first.name(), ", and ", path.string(), " holds ", kind.name());
    }
    if (kind.is_text) {
      check_model_reads_bytes(settings, run.model(),
                              std::holds_alternative<std::unique_ptr<RowFile>>(file));
    }
    if (auto* answers = std::get_if<JsonRows>(&file)) {
      rows.push_back(std::move(*answers));
    } else if (auto* other = std::get_if<std::unique_ptr<RowFile>>(&file)) {
      examples.push_back(std::move(*other));
    } else {
      runs.push_back(std::get<0>(std::move(file)));
    }
  }
  if (!examples.empty()) return list_examples(std::move(examples), settings, run, preparation);
  if (!run.model().heads().language()) {
    refuse(settings.path(), " has only text to predict, but model.heads.language is false");
  }
  return runs.empty() ? pack_answers(std::move(rows), settings, run, preparation.synonyms)
                      : cut_into_windows(std::move(runs), settings, run, preparation.synonyms);
}

}  // namespace moiety
