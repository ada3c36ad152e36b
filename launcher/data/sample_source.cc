#include "launcher/data/sample_source.h"

#include "launcher/data/formats.h"
#include "launcher/data/patterns.h"
#include "launcher/data/source_kinds.h"
#include "launcher/data/text.h"
#include "launcher/data/unreadable.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

struct FileKind {
  size_t form;  // which of OpenFile's alternatives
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

void check_model_reads_bytes(const config::Source& settings, const config::Model& model,
                             bool has_examples) {
  if (!model.tokenizer().empty()) {
    refuse(settings.path(),
           " is text, but the model has a tokenizer, so it cannot train on bytes. ",
           "Tokenize it first: ", tokenize_command(settings, model.tokenizer(), has_examples));
  }
  if (model.vocabulary() < kByteVocabulary) {
    refuse(settings.path(), " is text, which needs a vocabulary of at least ", kByteVocabulary,
           ", but model.vocabulary is ", model.vocabulary());
  }
}

Synonyms read_synonyms(const config::Augment::Text& settings) {
  if (Synonyms::is_on(settings) == settings.synonyms().empty()) {
    refuse("data.augment.text needs both a file of synonyms and a chance to replace or insert");
  }
  if (!Synonyms::is_on(settings)) return {{}, ""};
  const std::string list = read_small_file(settings.synonyms());
  return {settings, checked_text({settings.synonyms(), list})};
}

}  // namespace

Preparation::Preparation(const config::Run& run, bool trains)
    : for_training(trains),
      media(run.model(), run.data().media(), run.data().augment()),
      synonyms(read_synonyms(trains ? run.data().augment().text() : config::Augment::Text())) {}

void check_row_fits(int64_t inputs, int64_t length, const char* or_more) {
  if (inputs <= length) return;
  refuse("the row needs data.sequence_length=", inputs, or_more, ", not ", length,
         ". Raise that, or set the source's skip_long_rows=true");
}

std::unique_ptr<SampleSource> open_source(const config::Source& settings, const config::Run& run,
                                          const Preparation& preparation, Findings& findings) {
  const std::vector<std::filesystem::path> paths = files_named_by(settings.path());
  std::vector<std::unique_ptr<TokenSource>> runs;
  std::vector<JsonRows> rows;
  std::vector<std::unique_ptr<RowFile>> examples;
  FileKind first{};
  for (const std::filesystem::path& path : paths) {
    OpenFile file = open_data_file(path, settings, run, findings);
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
  if (!examples.empty()) {
    return list_examples(std::move(examples), settings, run, preparation, findings);
  }
  if (!run.model().heads().language()) {
    refuse(settings.path(), " has only text to predict, but model.heads.language is false");
  }
  return runs.empty()
             ? pack_answers(std::move(rows), settings, run, preparation.synonyms, findings)
             : cut_into_windows(std::move(runs), settings, run, preparation.synonyms, findings);
}

}  // namespace moiety
