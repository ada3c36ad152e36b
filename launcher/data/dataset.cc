#include "launcher/data/dataset.h"

#include <algorithm>

#include "launcher/data/order.h"
#include "runtime/core/error.h"
#include "runtime/core/random.h"

namespace moiety {
namespace {

constexpr int64_t kTokensCheckedAtStart = 1 << 20;

}  // namespace

Dataset::Dataset(const Sources& sources, const config::Run& run)
    : length_(run.data().sequence_length()),
      vocabulary_(run.model().vocabulary()),
      shuffle_(run.data().shuffle()),
      seed_(run.seed()) {
  for (const config::Source& settings : sources) {
    const TokenSource& source = *sources_.emplace_back(open_token_source(settings.path()));
    weights_.push_back(settings.weight());
    if (source.is_text() && vocabulary_ < kByteVocabulary) {
      refuse(settings.path(), " is text, which needs a vocabulary of at least ", kByteVocabulary,
             ", but model.vocabulary is ", vocabulary_);
    }
    if (source.size() <= length_) {
      refuse(settings.path(), " has ", source.size(), " tokens, too few for one sample of ",
             "data.sequence_length=", length_);
    }
    std::vector<int32_t> start(smaller(source.size(), kTokensCheckedAtStart));
    source.read(0, start, vocabulary_);
  }
}

int64_t Dataset::samples() const {
  int64_t total = 0;
  for (size_t source = 0; source < sources_.size(); ++source) total += samples_in(source);
  return total;
}

bool Dataset::has_text() const {
  return std::ranges::any_of(sources_, [](const auto& source) { return source->is_text(); });
}

std::vector<std::string> Dataset::fingerprints() const {
  std::vector<std::string> lines;
  for (const auto& source : sources_) lines.push_back(concat(source->size(), " tokens"));
  return lines;
}

void Dataset::append(size_t source, int64_t sample, Batch& batch) const {
  std::vector<int32_t> tokens(length_ + 1);
  sources_[source]->read(sample * length_, tokens, vocabulary_);
  batch.append(tokens);
}

Batch Dataset::training_batch(Range numbers) const {
  Batch batch;
  for (int64_t number = numbers.begin; number < numbers.end; ++number) {
    const Draw draw = draw_from_mixture(number, weights_);
    const int64_t count = samples_in(draw.source);
    const uint64_t key = random_bits(random_bits(seed_, draw.source), draw.number / count);
    const int64_t index = draw.number % count;
    append(draw.source, shuffle_ ? permuted(index, count, key) : index, batch);
  }
  return batch;
}

Batch Dataset::sequential_batch(Range numbers) const {
  Batch batch;
  for (int64_t number = numbers.begin; number < numbers.end; ++number) {
    size_t source = 0;
    int64_t sample = number;
    while (sample >= samples_in(source)) sample -= samples_in(source++);
    append(source, sample, batch);
  }
  return batch;
}

}  // namespace moiety
