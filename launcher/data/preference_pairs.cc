#include "launcher/data/preference_pairs.h"

#include <xxhash.h>

#include <nlohmann/json.hpp>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "launcher/config/preferences.h"
#include "launcher/data/row_length.h"
#include "launcher/data/source_kinds.h"

namespace moiety {
namespace {

class PreferencePairs final : public SampleSource {
 public:
  PreferencePairs(std::vector<std::unique_ptr<RowFile>> files, const config::Source& settings,
                  const config::Run& run, const SourcePart& part, Findings& findings)
      : files_(std::move(files)),
        length_(run.data().sequence_length()),
        context_(context_of(run.model())),
        vocabulary_(run.model().vocabulary()) {
    int64_t too_long = 0;
    for (const auto& file : files_) {
      file->each_row(findings, [&](int64_t place, const JsonRow& row) {
        if (longer_side(row) > length_ && settings.skip_long_rows()) {
          ++too_long;
          return;
        }
        check({file.get(), place}, row);
        const int64_t tokens = std::ssize(row.tokens) + std::ssize(row.rejected);
        rows_.push_back({{file.get(), place},
                         {1, tokens, tokens - 2 * larger(row.prompt_length, 1), longer_side(row)}});
        for (const std::vector<int32_t>* side : {&row.tokens, &row.rejected}) {
          hash_ = XXH3_64bits_withSeed(side->data(), side->size() * sizeof(int32_t),
                                       hash_ + row.prompt_length);
        }
      });
    }
    if (rows_.empty())
      refuse("no pair of ", settings.path(), " fits data.sequence_length=", length_);
    if (too_long > 0) {
      findings.add_warning(concat("skipping the pairs of ", settings.path(), " that do not fit in ",
                                  length_, " tokens: ", too_long));
    }
    part.select(rows_, settings.path());
  }

  int64_t samples() const override { return std::ssize(rows_); }
  SourceSize extent() const override {
    SourceSize sum;
    for (const Entry& row : rows_) sum = sum + row.size;
    return sum;
  }
  bool is_text() const override { return files_.front()->is_text(); }
  ItemCounts most_items() const override { return {.sides = 2}; }
  std::string fingerprint() const override {
    return absl::StrFormat("%d pairs, hash %016x", rows_.size(), hash_);
  }
  std::vector<RowPlace> rows_in(int64_t index) const override { return {rows_[index].where}; }

  Batch sample(int64_t index, const std::optional<DrawKeys>& /*keys*/) const override {
    const RowPlace where = rows_[index].where;
    const JsonRow row = where.file->row_at(where.place);
    if (row.rejected.empty()) refuse(where.file->name(), " changed while it was in use");
    check(where, row);
    Batch batch;
    batch.append_pair(row.tokens, row.rejected, row.prompt_length);
    return batch;
  }

 private:
  struct Entry {
    RowPlace where;
    SourceSize size;
  };

  static int64_t longer_side(const JsonRow& row) {
    return larger(std::ssize(row.tokens), std::ssize(row.rejected)) - 1;
  }

  void check(RowPlace where, const JsonRow& row) const {
    check_row_fits(*where.file, where.place, longer_side(row), length_, context_);
    where.file->check_ids(where.place, row, vocabulary_);
  }

  std::vector<std::unique_ptr<RowFile>> files_;
  int64_t length_;
  int32_t context_;
  int32_t vocabulary_;
  std::vector<Entry> rows_;
  uint64_t hash_ = 0;
};

}  // namespace

std::unique_ptr<SampleSource> list_pairs(std::vector<std::unique_ptr<RowFile>> files,
                                         const config::Source& settings, const config::Run& run,
                                         const SourcePart& part, Findings& findings) {
  return std::make_unique<PreferencePairs>(std::move(files), settings, run, part, findings);
}

void check_pairs_fit_loss(const SampleSource& source, const config::Source& settings,
                          const config::Run& run) {
  if (source.has_pairs() == uses_dpo(run)) return;
  // The path may be that of the ids which the run made of the user's file.
  const std::string& name = settings.name().empty() ? settings.path() : settings.name();
  if (uses_dpo(run)) {
    refuse("loss.dpo trains on pairs, but ", name,
           R"( has no rows with "prompt", "chosen" and "rejected")");
  }
  refuse(name, " has pairs of a chosen and a rejected answer, which need loss.dpo. ",
         "Set loss.dpo.beta=0.1");
}

}  // namespace moiety
