#include "launcher/data/example.h"

#include "model/config/media_shape.h"
#include "runtime/kernels/team.h"

namespace moiety {
namespace {

// The last token of a text is only a target.
bool ends_in_target(const JsonRow& row) {
  return std::ssize(row.tokens) > larger(row.prompt_length, 1) && !is_mark(row.tokens.back());
}

}  // namespace

int64_t text_inputs_of(const JsonRow& row) {
  return std::ssize(row.tokens) - std::ssize(row.media) - (ends_in_target(row) ? 1 : 0);
}

Batch example_of(const JsonRow& row, std::vector<MediaItem> items, const config::Model& model) {
  Batch batch;
  batch.media = std::move(items);
  auto item = batch.media.begin();
  int64_t prompt_rows = 0;
  for (int64_t index = 0; index < std::ssize(row.tokens); ++index) {
    const int32_t token = row.tokens[index];
    const int64_t first = std::ssize(batch.tokens);
    if (is_mark(token)) {
      item->rows = {first, first + item->rows.size()};
      batch.tokens.resize(item->rows.end, 0);
      batch.modalities.resize(item->rows.end, MediaShape(model, item->modality).modality_of_rows());
      ++item;
    } else {
      if (first > 0 && index >= row.prompt_length && model.heads().language()) {
        batch.targets.back() = row.labels.empty() ? token : row.labels[index];
      }
      if (index + 1 == std::ssize(row.tokens) && ends_in_target(row)) break;
      batch.tokens.push_back(token);
      batch.modalities.push_back(Modality::kText);
    }
    batch.targets.resize(batch.tokens.size(), kernels::kNone);
    if (index < row.prompt_length) prompt_rows = std::ssize(batch.tokens);
  }
  if (batch.media.empty()) batch.modalities.clear();
  const int64_t rows = std::ssize(batch.tokens);
  batch.lengths = {rows};
  if (row.has_prompt && batch.target_count() > 0) {
    batch.answers.push_back({larger(prompt_rows - 1, 0), rows});
  }
  const config::OutputHeads& heads = model.heads();
  batch.examples.push_back({.rows = {0, rows},
                            .prompt = {0, prompt_rows > 0 ? prompt_rows : rows},
                            .label = heads.classes() > 0 ? row.label : -1,
                            .action = row.action});
  return batch;
}

}  // namespace moiety
