// The decoder as the text encoder of the contrastive loss.
#include <algorithm>

#include "model/decoder/decoder.h"
#include "runtime/ops/row_mix.h"

namespace moiety {
namespace {

// The batch's items that stand in these rows.
std::span<const MediaItem> media_in(const Batch& batch, Range rows) {
  const auto first_from = [&](int64_t row) {
    return std::ranges::partition_point(
        batch.media, [row](const MediaItem& item) { return item.rows.begin < row; });
  };
  return {first_from(rows.begin), first_from(rows.end)};
}

std::vector<int32_t> answer_of(const Batch& batch, const Example& example) {
  std::vector<int32_t> tokens;
  auto next = batch.tokens.begin() + example.prompt.end;
  for (const MediaItem& item : media_in(batch, {example.prompt.end, example.rows.end})) {
    tokens.insert(tokens.end(), next, batch.tokens.begin() + item.rows.begin);
    next = batch.tokens.begin() + item.rows.end;
  }
  tokens.insert(tokens.end(), next, batch.tokens.begin() + example.rows.end);
  return tokens;
}

}  // namespace

std::vector<int64_t> Decoder::pairs_in(const Batch& batch) {
  std::vector<int64_t> pairs;
  for (int64_t index = 0; index < std::ssize(batch.examples); ++index) {
    const Example& example = batch.examples[index];
    if (!media_in(batch, example.rows).empty() && !answer_of(batch, example).empty()) {
      pairs.push_back(index);
    }
  }
  return pairs;
}

Embeddings Decoder::embed_pairs(Tape& tape, const Batch& batch) {
  store_.request(declared_[0], declared_[1]);
  const Features features = inputs_.features({tape, store_}, batch);
  ops::RowMix means;
  Batch answers;
  for (const int64_t index : pairs_in(batch)) {
    const Example& example = batch.examples[index];
    const std::span<const MediaItem> items = media_in(batch, example.rows);
    means.add_mean(
        std::span(features.items).subspan(items.data() - batch.media.data(), items.size()));
    const std::vector<int32_t> tokens = answer_of(batch, example);
    answers.tokens.insert(answers.tokens.end(), tokens.begin(), tokens.end());
    answers.lengths.push_back(std::ssize(tokens));
  }
  const Var media = ops::mix_rows(tape, features.values, std::move(means));
  Strands strands = through_blocks(tape, {answers}, {});
  return heads_->embed(tape, media,
                       heads_->pooled(tape, final_states(strands.front()), answers.documents()));
}

}  // namespace moiety
