#include "launcher/data/source_kinds.h"

#include <xxhash.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "launcher/data/example.h"
#include "launcher/data/oversampler.h"
#include "launcher/data/row_length.h"
#include "launcher/data/skip_counts.h"
#include "runtime/base/random.h"

namespace moiety {
namespace {

// Of a source's first media files, start-up checks that many exist, hashes fewer, and decodes a
// few. If one fails to decode, the next that is hashed is tried.
constexpr int64_t kFilesFoundAtStart = 4096;
constexpr int64_t kFilesHashedAtStart = 64;
constexpr int64_t kFilesDecodedAtStart = 4;

// Whether augmentation moves an image, so that its action no longer matches it.
bool spoils_actions(const config::Augment::Image& settings) {
  return (settings.crop() < 1 || settings.shift() > 0 || settings.flip()) &&
         !settings.keep_actions();
}

class ExampleRows final : public SampleSource {
 public:
  ExampleRows(std::vector<std::unique_ptr<RowFile>> files, const config::Source& settings,
              const config::Run& run, const Preparation& preparation, Findings& findings)
      : files_(std::move(files)),
        media_(preparation.media),
        synonyms_(preparation.synonyms),
        model_(media_.model()),
        length_(run.data().sequence_length()),
        skips_long_rows_(settings.skip_long_rows()),
        spoils_actions_(preparation.for_training && spoils_actions(run.data().augment().image())) {
    std::vector<Oversampler::Row> kinds;
    for (const auto& file : files_) {
      file->each_row(findings, [&](int64_t place, const JsonRow& row) {
        file->check_ids(place, row, model_.vocabulary());
        if (!file->naming_row(place, [&] { return admit(row); })) return;
        rows_.push_back({file.get(), place});
        look_at_media(row);
        kinds.push_back({RowKind::of(row.media), row.label});
      });
    }
    if (rows_.empty()) {
      refuse("no row of ", settings.path(), " fits data.sequence_length=", length_);
    }
    check_unusable_rows(run.data().media());
    preparation.part.select(rows_, settings.path());
    preparation.part.select(kinds, settings.path());
    oversampler_ = Oversampler(run.data().oversample(), kinds);
    if (oversampler_.draws_nothing() && preparation.for_training) {
      refuse("data.oversample gives every row of ", settings.path(), " the weight 0");
    }
  }

  int64_t samples() const override { return std::ssize(rows_); }
  SourceSize extent() const override { return {samples()}; }
  bool is_text() const override { return files_.front()->is_text(); }
  bool has_media() const override { return media_files_ > 0; }
  ItemCounts most_items() const override { return most_items_; }
  std::vector<RowPlace> rows_in(int64_t index) const override { return {rows_[index]}; }
  std::string fingerprint() const override {
    return absl::StrFormat("%d rows with %d media files, hash %016x", rows_.size(), media_files_,
                           hash_);
  }

  Batch sample(int64_t index, const std::optional<DrawKeys>& keys) const override {
    const RowPlace& entry = entry_at(index, keys);
    return entry.file->file().reading([&] {
      JsonRow row = entry.file->row_at(entry.place);
      entry.file->check_ids(entry.place, row, model_.vocabulary());
      entry.file->naming_row(entry.place, [&] { check_heads(row); });
      std::vector<MediaItem> items = usable_items(row, keys);
      if (keys) synonyms_.reword(row, length_ - inputs_of(row, items), keys->draw);
      return example_of(row, std::move(items), model_);
    });
  }

  std::string sample_name(int64_t index, const std::optional<DrawKeys>& keys) const override {
    const RowPlace& entry = entry_at(index, keys);
    return entry.file->row_name(entry.place);
  }

  bool repeats_row(int64_t index, const DrawKeys& keys) const override {
    return index > 0 && &entry_at(index - 1, keys) == &entry_at(index, keys);
  }

 private:
  const RowPlace& entry_at(int64_t index, const std::optional<DrawKeys>& keys) const {
    return rows_[keys ? oversampler_.row_at(index, keys->pass) : index];
  }

  std::vector<MediaItem> usable_items(const JsonRow& row,
                                      const std::optional<DrawKeys>& keys) const {
    try {
      std::vector<MediaItem> items = read_items(row, keys);
      // A clip that has been stretched may no longer fit.
      if (keys && inputs_of(row, items) > length_) items = read_items(row, std::nullopt);
      check_row_fits(inputs_of(row, items), length_);
      return items;
    } catch (const InputError& error) {
      throw UnusableRow(error.what());
    }
  }

  std::vector<MediaItem> read_items(const JsonRow& row, const std::optional<DrawKeys>& keys) const {
    std::vector<MediaItem> items;
    for (const MediaFile& file : row.media) {
      items.push_back(keys ? media_.read(file, random_bits(~keys->draw, items.size()))
                           : media_.read(file));
    }
    return items;
  }

  static int64_t inputs_of(const JsonRow& row, const std::vector<MediaItem>& items) {
    int64_t inputs = text_inputs_of(row);
    for (const MediaItem& item : items) inputs += item.rows.size();
    return inputs;
  }

  // The row's input tokens, if each of its clips has this many frames.
  int64_t inputs_of(const JsonRow& row, int64_t frames) const {
    int64_t inputs = text_inputs_of(row);
    for (const MediaFile& file : row.media)
      inputs += MediaShape(model_, file.modality).rows(frames);
    return inputs;
  }

  void check_heads(const JsonRow& row) const {
    const config::OutputHeads& heads = model_.heads();
    if (heads.classes() > 0 && row.label >= heads.classes()) {
      refuse("its label is ", row.label, ", but model.heads.classes is ", heads.classes(),
             ", and labels count from 0");
    }
    if (!row.action.empty() && std::ssize(row.action) != heads.actions()) {
      refuse("its action has ", row.action.size(), " numbers, but model.heads.actions is ",
             heads.actions());
    }
    const bool has_text = std::ssize(row.tokens) > larger(row.prompt_length, 1);
    const bool is_pair = has_text && row.has_prompt && !row.media.empty();
    if (!(has_text && heads.language()) && !(is_pair && heads.contrastive_width() > 0) &&
        !(row.label >= 0 && heads.classes() > 0) && row.action.empty()) {
      refuse("it has no text, label or action that one of model.heads could learn");
    }
  }

  // A row whose media cannot be read stays, to be counted when it is drawn.
  bool has_long_clips(const JsonRow& row) const {
    try {
      return inputs_of(row, read_items(row, std::nullopt)) > length_;
    } catch (const InputError&) {
      return false;
    }
  }

  // Returns whether the row is to be used.
  bool admit(const JsonRow& row) {
    check_heads(row);
    if (spoils_actions_ && !row.action.empty() && RowKind::of(row.media).is(Modality::kImage)) {
      refuse("data.augment.image would crop, shift or flip its image, but cannot move its action. ",
             "Turn those off, or set data.augment.image.keep_actions=true if actions stay right");
    }
    for (const MediaFile& file : row.media) media_.check_modality(file);
    const int64_t least = inputs_of(row, 1);
    const int64_t most = inputs_of(row, model_.audio().max_frames());
    if (skips_long_rows_ && most > length_ && (least > length_ || has_long_clips(row))) {
      return false;
    }
    check_row_fits(least, length_, most > least ? " or more" : "");
    hash_ += row.prompt_length + int64_t{row.label} * INT32_MAX;
    add_to_hash(std::span(row.tokens));
    add_to_hash(std::span(row.action));
    if (!row.labels.empty()) add_to_hash(std::span(row.labels));
    const int64_t images = std::ranges::count(row.media, Modality::kImage, &MediaFile::modality);
    most_items_.cover({images, std::ssize(row.media) - images});
    return true;
  }

  // Checks the files of the last of `rows_`, and notes it if they are unusable.
  void look_at_media(const JsonRow& row) {
    std::string cause;
    for (const MediaFile& file : row.media) {
      try {
        look_at(file);
      } catch (const InputError& error) {
        cause = error.what();
      }
    }
    if (!cause.empty()) unusable_.push_back({samples() - 1, cause});
  }

  void look_at(const MediaFile& file) {
    const std::string name = std::filesystem::path(file.name).filename();
    add_to_hash(std::span(name));
    if (++media_files_ > kFilesFoundAtStart) return;
    if (media_files_ > kFilesHashedAtStart) {
      media_.check_present(file);
      return;
    }
    media_.with_bytes(file, [&](std::string_view bytes) { add_to_hash(std::span(bytes)); });
    if (decoded_files_ == kFilesDecodedAtStart) return;
    media_.read(file);
    ++decoded_files_;
  }

  // A wrong folder or format should not wait for the step that meets it.
  void check_unusable_rows(const config::Media& settings) const {
    if (unusable_.empty()) return;
    const auto describe = [&] {
      const Skip& first = unusable_.front();
      return concat(sample_name(first.number, std::nullopt), ": ", first.cause);
    };
    if (decoded_files_ == 0) {
      refuse(describe(), media_files_ > 1 ? ". None of the source's first files can be used" : "");
    }
    check_skipped_share(std::ssize(unusable_), samples(), settings, describe);
  }

  void add_to_hash(auto values) {
    hash_ = XXH3_64bits_withSeed(values.data(), values.size_bytes(), hash_);
  }

  std::vector<std::unique_ptr<RowFile>> files_;
  const MediaReader& media_;
  const Synonyms& synonyms_;
  const config::Model& model_;
  int64_t length_;
  bool skips_long_rows_;
  bool spoils_actions_;
  std::vector<RowPlace> rows_;
  Oversampler oversampler_;
  int64_t media_files_ = 0;
  ItemCounts most_items_;
  int64_t decoded_files_ = 0;
  std::vector<Skip> unusable_;  // of the rows that start-up looked at
  uint64_t hash_ = 0;
};

}  // namespace

std::unique_ptr<SampleSource> list_examples(std::vector<std::unique_ptr<RowFile>> files,
                                            const config::Source& settings, const config::Run& run,
                                            const Preparation& preparation, Findings& findings) {
  return std::make_unique<ExampleRows>(std::move(files), settings, run, preparation, findings);
}

}  // namespace moiety
