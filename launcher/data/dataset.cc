#include "launcher/data/dataset.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <iostream>
#include <numeric>

#include "launcher/data/order.h"
#include "launcher/data/preference_pairs.h"
#include "launcher/data/row_kind.h"
#include "launcher/data/source_kinds.h"
#include "launcher/data/token_record.h"
#include "runtime/base/error.h"
#include "runtime/base/random.h"

namespace moiety {
namespace {

std::string usual_name(const config::Source& source) {
  return source.name().empty() ? std::filesystem::path(source.path()).filename().string()
                               : source.name();
}

int64_t decoding_threads(const config::Media& settings) {
  constexpr int kMostByDefault = 8;
  if (settings.has_threads()) return settings.threads();
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  return std::clamp(CPU_COUNT(&cores), 1, kMostByDefault);
}

}  // namespace

Dataset::Dataset(const Sources& given, const config::Run& run)
    : loss_weights_(run.loss().modality()),
      media_settings_(run.data().media()),
      shuffle_(run.data().shuffle()),
      seed_(run.seed()) {
  const bool trains = &given == &run.data().train();
  const bool is_held_out =
      &given == &run.data().validation() && given.empty() && run.data().held_out() > 0;
  const Sources& sources = is_held_out ? run.data().train() : given;
  preparation_ = std::make_shared<Preparation>(
      run, trains, trains || is_held_out ? SourcePart(run, is_held_out) : SourcePart());
  check_token_records(sources, run);
  for (const config::Source& settings : sources) {
    const std::string name = usual_name(settings);
    const bool shared = std::ranges::count(sources, name, usual_name) > 1;
    names_.push_back(shared ? concat(name, "[", names_.size(), "]") : name);
    Findings findings;
    sources_.push_back(open_source(settings, run, *preparation_, findings));
    if (trains) check_pairs_fit_loss(*sources_.back(), settings, run);
    if (is_held_out) findings = {};  // they are those of the training data
    if (!is_held_out)
      malformed_rows_ += findings.malformed_rows() + malformed_rows_before(settings);
    std::ranges::move(findings.warnings(settings.path()), std::back_inserter(warnings_));
    weights_.push_back(settings.weight());
    if (sources_.back()->has_media()) threads_ = decoding_threads(run.data().media());
  }
  if (preparation_->synonyms.is_on() && !has_text()) {
    refuse("data.augment.text changes words, but data.train has only token ids");
  }
}

const config::Model& Dataset::model() const { return preparation_->media.model(); }

int64_t Dataset::samples() const {
  int64_t total = 0;
  for (const auto& source : sources_) total += source->samples();
  return total;
}

SourceSize Dataset::extent() const {
  SourceSize total;
  for (const auto& source : sources_) total = total + source->extent();
  return total;
}

double Dataset::samples_in_epoch() const {
  const double total = std::reduce(weights_.begin(), weights_.end());
  double most = 0;
  for (size_t source = 0; source < sources_.size(); ++source) {
    most = std::max(most, static_cast<double>(samples_in(source)) * (total / weights_[source]));
  }
  return most;
}

int64_t Dataset::samples_in_largest() const {
  int64_t most = 0;
  for (const auto& source : sources_) most = larger(most, source->samples());
  return most;
}

ItemCounts Dataset::most_items() const {
  ItemCounts most;
  for (const auto& source : sources_) most.cover(source->most_items());
  return most;
}

bool Dataset::has_text() const { return std::ranges::any_of(sources_, &SampleSource::is_text); }

bool Dataset::has_media() const { return std::ranges::any_of(sources_, &SampleSource::has_media); }

std::vector<std::string> Dataset::fingerprints() const {
  std::vector<std::string> lines;
  const Synonyms& synonyms = preparation_->synonyms;
  for (const auto& source : sources_) {
    lines.push_back(source->fingerprint());
    if (synonyms.is_on()) lines.back() += concat(", synonyms ", std::hex, synonyms.hash());
  }
  return lines;
}

Batch Dataset::gather(Range numbers, const MakeSample& sample, std::vector<Skip>* skips) const {
  const int64_t parts = std::clamp<int64_t>(numbers.size(), 1, threads_);
  std::vector<std::vector<Skip>> skipped(parts);
  const auto join = [&](int64_t part) {
    const Range some = numbers.part(part, parts);
    Batch batch;
    for (int64_t number = some.begin; number < some.end; ++number) {
      batch.extend(sample(number, skipped[part]));
    }
    return batch;
  };
  std::vector<std::future<Batch>> others;
  for (int64_t part = 1; part < parts; ++part) {
    others.push_back(std::async(std::launch::async, join, part));
  }
  Batch batch = join(0);
  for (std::future<Batch>& other : others) batch.extend(other.get());
  if (skips == nullptr) return batch;
  for (std::vector<Skip>& some : skipped) std::ranges::move(some, std::back_inserter(*skips));
  return batch;
}

Dataset::Place Dataset::place_of(int64_t number) const {
  const Draw draw = draw_from_mixture(number, weights_);
  const int64_t count = samples_in(draw.source);
  const int64_t pass = draw.number / count;
  const int64_t index = draw.number % count;
  const DrawKeys keys{random_bits(random_bits(seed_, draw.source), pass),
                      random_bits(~seed_, number)};
  return {.source = draw.source,
          .pass = pass,
          .drawn = index + 1,
          .index = shuffle_ ? permuted(index, count, keys.pass) : index,
          .keys = keys};
}

// A substitute that fails too is not counted here, since its own turn comes in each pass.
Batch Dataset::usable_sample(int64_t number, std::vector<Skip>& skips) const {
  constexpr int kMostSubstitutes = 64;
  const Place place = place_of(number);
  const SampleSource& from = source(place.source);
  const uint64_t choice_key = random_bits(place.keys.draw, UINT64_MAX);
  int64_t index = place.index;
  for (int attempt = 0; attempt <= kMostSubstitutes; ++attempt) {
    try {
      return from.sample(index, place.keys);
    } catch (const UnusableRow& error) {
      if (attempt == 0) skips.push_back({number, error.what()});
    }
    index = static_cast<int64_t>(random_bits(choice_key, attempt) % from.samples());
  }
  refuse(from.sample_name(place.index, place.keys), ": ", skips.back().cause,
         ". Nor can the media of ", kMostSubstitutes, " rows that were picked at random be used");
}

Batch Dataset::training_sample(int64_t number, std::vector<Skip>& skips) const {
  Batch batch = usable_sample(number, skips);
  batch.samples = {number};
  const auto weight = static_cast<float>(RowKind::of(batch.media).weight_in(loss_weights_));
  if (weight != 1) batch.weights.assign(batch.tokens.size(), weight);
  for (Example& example : batch.examples) example.weight = weight;
  return batch;
}

Batch Dataset::training_batch(Range numbers, std::vector<Skip>* skips) const {
  return gather(numbers, std::bind_front(&Dataset::training_sample, this), skips);
}

Batch Dataset::sequential_batch(Range numbers, size_t source, std::vector<Skip>* skips) const {
  const auto sample = [&](int64_t index, std::vector<Skip>& skipped) {
    try {
      Batch batch = sources_[source]->sample(index, std::nullopt);
      batch.samples = {index};
      return batch;
    } catch (const UnusableRow& error) {
      skipped.push_back({index, error.what()});
      return Batch();
    }
  };
  return gather(numbers, sample, skips);
}

void Dataset::warn() const {
  for (const std::string& line : warnings_) std::cerr << concat("warning: ", line, "\n");
}

void Dataset::name_skip(const std::string& cause,
                        const std::function<std::string()>& describe) const {
  if (std::ssize(named_causes_) > kMostRowsNamed || !named_causes_.insert(cause).second) return;
  std::cerr << (std::ssize(named_causes_) > kMostRowsNamed
                    ? "warning: more rows are skipped, which are counted but not named\n"
                    : concat("warning: skipping ", describe(), "\n"));
}

}  // namespace moiety
