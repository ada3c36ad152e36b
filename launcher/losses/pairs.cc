#include "launcher/losses/pairs.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/ops/row_mix.h"

namespace moiety {
namespace {

// As in CLIP, whose training is unstable above it.
constexpr double kLargestPairScale = 100;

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

uint64_t hash_of_media(const Batch& batch, Range rows) {
  uint64_t hash = 0;
  for (const MediaItem& item : media_in(batch, rows))
    hash = XXH3_64bits_withSeed(item.values->data(), item.values->size() * sizeof(float), hash);
  return hash;
}

}  // namespace

std::vector<int64_t> pairs_in(const Batch& batch) {
  std::vector<int64_t> pairs;
  for (int64_t index = 0; index < std::ssize(batch.examples); ++index) {
    const Example& example = batch.examples[index];
    if (!media_in(batch, example.rows).empty() && !answer_of(batch, example).empty())
      pairs.push_back(index);
  }
  return pairs;
}

PairEmbeddings embed_pairs(Tape& tape, const LocalModel& model, const Batch& batch) {
  const Embedding& embedding = model.decoder.embedding();
  const Features features = [&] {
    const UnitLease lease(tape, model.store, embedding.unit());
    return embedding.features(tape, model.pass_over(batch));
  }();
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
  const TaskHeads& heads = model.decoder.head().tasks();
  return heads.embed(
      tape, media,
      heads.pooled(tape, model.states(tape, model.pass_over(answers)), answers.documents()));
}

void Pairs::add(const LocalModel& model, const Batch& batch) {
  Tape tape(false);
  const auto embedded = embed_pairs(tape, model, batch);
  for (const int side : {0, 1}) {
    const auto values = (side == 0 ? embedded.media : embedded.text).value.to_host<float>();
    sides[side].embeddings.insert(sides[side].embeddings.end(), values.begin(), values.end());
  }
  for (const auto index : pairs_in(batch)) {
    const Example& example = batch.examples[index];
    sides[0].hashes.push_back(hash_of_media(batch, example.rows));
    sides[1].hashes.push_back(
        XXH3_64bits(&batch.tokens[example.prompt.end],
                    (example.rows.end - example.prompt.end) * sizeof(int32_t)));
  }
}

PairScores::PairScores(const LocalModel& model, const Pairs& own)
    : scale_(std::min(
          kLargestPairScale,
          std::exp(double{model.decoder.head().tasks().log_scale().value().to_host<float>()[0]}))) {
  const World& world = model.world();
  const std::vector<int64_t> counts = from_all_ranks(world, std::vector{own.size()});
  own_.begin = std::reduce(counts.begin(), counts.begin() + world.rank());
  own_.end = own_.begin + own.size();
  for (const int side : {0, 1}) {
    const Side& gathered = all_.sides[side] = {from_all_ranks(world, own.sides[side].embeddings),
                                               from_all_ranks(world, own.sides[side].hashes)};
    if (all_.size() == 0) return;
    embeddings_[side] = Tensor::from_host(model.store.device(), gathered.embeddings)
                            .reshaped({all_.size(), std::ssize(gathered.embeddings) / all_.size()});
  }
}

bool PairScores::scale_is_capped() const { return scale_ == kLargestPairScale; }

std::vector<float> PairScores::scores(int side, Range rows) const {
  if (rows.size() == 0) return {};
  const Tensor& others = embeddings_[1 - side];
  const Tensor cosines = others.like({rows.size(), others.rows()});
  others.device().compute().gemm({rows.size(), others.rows(), others.width(),
                                  plain(embeddings_[side].slice(rows).matrix()),
                                  transposed(others.matrix()), plain(cosines.matrix())});
  std::vector<float> values = cosines.to_host<float>();
  for (float& value : values) value *= static_cast<float>(scale_);
  return values;
}

Tensor PairScores::mix_of_others(int side, const std::vector<float>& weights) const {
  const Tensor& others = embeddings_[1 - side];
  const int64_t rows = std::ssize(weights) / others.rows();
  const Tensor factors =
      Tensor::from_host(others.device(), weights).reshaped({rows, others.rows()});
  Tensor sums = others.like({rows, others.width()});
  others.device().compute().gemm({rows, others.width(), others.rows(), plain(factors.matrix()),
                                  plain(others.matrix()), plain(sums.matrix())});
  return sums;
}

double log_sum_exp(std::span<const float> scores) {
  const double highest = std::ranges::max(scores);
  double sum = 0;
  for (const float score : scores) sum += std::exp(score - highest);
  return highest + std::log(sum);
}

}  // namespace moiety
