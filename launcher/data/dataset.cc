#include "launcher/data/dataset.h"

#include <algorithm>
#include <filesystem>

#include "launcher/data/order.h"
#include "runtime/core/error.h"
#include "runtime/core/random.h"

namespace moiety {
namespace {

std::string usual_name(const config::Source& source) {
  return source.name().empty() ? std::filesystem::path(source.path()).filename().string()
                               : source.name();
}

}  // namespace

Dataset::Dataset(const Sources& sources, const config::Run& run)
    : shuffle_(run.data().shuffle()), seed_(run.seed()) {
  for (const config::Source& settings : sources) {
    const std::string name = usual_name(settings);
    const bool shared = std::ranges::count(sources, name, usual_name) > 1;
    names_.push_back(shared ? concat(name, "[", names_.size(), "]") : name);
    sources_.push_back(open_source(settings, run));
    weights_.push_back(settings.weight());
  }
}

int64_t Dataset::samples() const {
  int64_t total = 0;
  for (const auto& source : sources_) total += source->samples();
  return total;
}

bool Dataset::has_text() const { return std::ranges::any_of(sources_, &SampleSource::is_text); }

std::vector<std::string> Dataset::fingerprints() const {
  std::vector<std::string> lines;
  for (const auto& source : sources_) lines.push_back(source->fingerprint());
  return lines;
}

Batch Dataset::training_batch(Range numbers) const {
  Batch batch;
  for (int64_t number = numbers.begin; number < numbers.end; ++number) {
    const Draw draw = draw_from_mixture(number, weights_);
    const int64_t count = samples_in(draw.source);
    const uint64_t key = random_bits(random_bits(seed_, draw.source), draw.number / count);
    const int64_t index = draw.number % count;
    sources_[draw.source]->append(shuffle_ ? permuted(index, count, key) : index, batch);
    batch.samples.push_back(number);
  }
  return batch;
}

Batch Dataset::sequential_batch(Range numbers, size_t source) const {
  Batch batch;
  for (int64_t sample = numbers.begin; sample < numbers.end; ++sample) {
    sources_[source]->append(sample, batch);
  }
  return batch;
}

}  // namespace moiety
