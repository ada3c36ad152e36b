#include "launcher/eval/evaluation.h"

#include <future>

#include "launcher/data/row_kind.h"
#include "launcher/data/shares.h"
#include "launcher/data/skip_counts.h"
#include "launcher/losses/loss.h"
#include "model/config/media_shape.h"

namespace moiety {
namespace {

// The figures of all losses, one after the other.
struct ValidationSums {
  std::vector<Figure> figures;

  ValidationSums& operator+=(const ValidationSums& other) {
    if (figures.empty()) return *this = other;
    for (size_t index = 0; index < figures.size(); ++index)
      figures[index].add(other.figures[index].sum, other.figures[index].count);
    return *this;
  }

  void all_reduce(const World& world) {
    std::vector<double> values;
    for (const Figure& figure : figures) values.insert(values.end(), {figure.sum, figure.count});
    world.sum(values, "the sum of the validation loss");
    for (size_t index = 0; index < figures.size(); ++index)
      figures[index] = {figures[index].name, values[2 * index], values[2 * index + 1]};
  }

  Figure language() const {
    const auto found = std::ranges::find(figures, "loss", &Figure::name);
    return found == figures.end() ? Figure() : *found;
  }

  // The mean cross-entropy of text; without any, the sum of the other heads' losses, if any.
  std::optional<double> loss() const {
    if (language().count > 0) return language().sum / language().count;
    std::optional<double> total;
    for (const auto& [name, sum, count] : figures) {
      if (name.ends_with("_loss") && count > 0) total = total.value_or(0) + sum / count;
    }
    return total;
  }
};

// The sums of some sources.
struct Scores {
  std::array<ValidationSums, RowKind::kCount> of_kind;
  ValidationSums of_whole_sources;
  int64_t skipped = 0;

  void add(const Scores& other) {
    for (int kind = 0; kind < RowKind::kCount; ++kind) of_kind[kind] += other.of_kind[kind];
    of_whole_sources += other.of_whole_sources;
    skipped += other.skipped;
  }

  // All but the main loss. `suffix` names the source. Returns the sums of all kinds.
  ValidationSums list_figures(bool by_modality, const std::string& suffix, Figures& figures) const {
    ValidationSums whole = of_whole_sources;
    for (const ValidationSums& sums : of_kind) whole += sums;
    for (const auto& [name, sum, count] : whole.figures) {
      if (name != "loss" && count > 0)
        figures.emplace_back(concat("validation_", name, suffix), sum / count);
    }
    if (!by_modality) return whole;
    for (const Modality modality : {Modality::kText, Modality::kImage, Modality::kAudio}) {
      ValidationSums sums;
      for (int kind = 0; kind < RowKind::kCount; ++kind) {
        if (RowKind{kind}.is(modality)) sums += of_kind[kind];
      }
      if (const std::optional<double> loss = sums.loss()) {
        figures.emplace_back(concat("validation_", name_of(modality), "_loss", suffix), *loss);
      }
    }
    return whole;
  }
};

// Calls visit(loss, its figures) for each loss.
void each_loss(const Losses& losses, ValidationSums& sums, const auto& visit) {
  std::span<Figure> rest = sums.figures;
  for (const auto& loss : losses) {
    const size_t own = loss->figures().size();
    visit(*loss, rest.first(own));
    rest = rest.subspan(own);
  }
}

// The batch's sequences of each kind that any rank has. The loss op gives one sum for a pass.
std::vector<std::pair<RowKind, Batch>> split_by_kind(const Batch& batch, const World& world) {
  std::array<Batch, RowKind::kCount> parts;
  std::array<double, RowKind::kCount> counts{};
  for (int64_t index = 0; index < std::ssize(batch.lengths); ++index) {
    const Batch sequence = batch.part({index, index + 1});
    const int kind = RowKind::of(sequence.media).number;
    parts[kind].extend(sequence);
    ++counts[kind];
  }
  world.sum(counts, "the count of each kind of validation row");
  std::vector<std::pair<RowKind, Batch>> present;
  for (int kind = 0; kind < RowKind::kCount; ++kind) {
    if (counts[kind] > 0) present.emplace_back(RowKind{kind}, std::move(parts[kind]));
  }
  return present;
}

Scores score_source(const config::Run& run, const LocalModel& model, const Dataset& data,
                    size_t source, const std::function<void()>& between_batches, RowScores* rows) {
  const World& world = model.world();
  const std::vector<Range> parts =
      micro_batches_of({0, data.samples_in(source)}, model.replica(), model.micro_batch);
  std::vector<Skip> skips;
  const auto start_reading = [&](size_t index) {
    return std::async(std::launch::async, &Dataset::sequential_batch, &data, parts[index], source,
                      &skips);
  };
  Scores scores;
  const Losses losses = make_losses(run);
  for (const auto& loss : losses)
    std::ranges::copy(loss->figures(), std::back_inserter(scores.of_whole_sources.figures));
  scores.of_kind.fill(scores.of_whole_sources);
  std::future<Batch> next = start_reading(0);
  for (size_t index = 0; index < parts.size(); ++index) {
    between_batches();
    Batch batch;
    world.together("reading validation data", [&] { batch = next.get(); });
    if (index + 1 < parts.size()) next = start_reading(index + 1);
    for (const auto& of_kind : split_by_kind(batch, world)) {
      const Tensor states = model.states(of_kind.second);
      for (const auto& loss : losses) loss->before_validating(model, of_kind.second);
      if (!model.has_head()) continue;
      const Batch sequences = model.own_sequences(of_kind.second);
      each_loss(
          losses, scores.of_kind[of_kind.first.number],
          [&](Loss& loss, std::span<Figure> own) { loss.validate(model, sequences, states, own); });
      if (rows != nullptr) rows->add(model, source, of_kind.second, states);
    }
    model.communicator.synchronize();  // which keeps the batch's time out of the next step's
  }
  if (!model.replica().leads) skips.clear();
  scores.skipped = count_validation_skips(data, source, world, skips);
  each_loss(losses, scores.of_whole_sources,
            [&](Loss& loss, std::span<Figure> own) { loss.finish_validation(model, own); });
  scores.of_whole_sources.all_reduce(world);
  for (ValidationSums& sums : scores.of_kind) sums.all_reduce(world);
  return scores;
}

}  // namespace

void Evaluation::add_to(StepReport& report) const {
  report.validation_loss = loss;
  report.extras.insert(report.extras.end(), details.begin(), details.end());
}

Evaluation evaluate(const config::Run& run, const LocalModel& model, const Dataset& data,
                    const std::function<void()>& between_batches, RowScores* rows) {
  const bool by_modality = takes_media(data.model());
  Evaluation result{};
  Scores total;
  for (size_t source = 0; source < data.names().size(); ++source) {
    const Scores scores = score_source(run, model, data, source, between_batches, rows);
    total.add(scores);
    if (data.names().size() == 1) break;
    const std::string suffix = "/" + data.names()[source];
    Figures figures;
    const ValidationSums sums = scores.list_figures(by_modality, suffix, figures);
    result.details.emplace_back("validation_loss" + suffix, sums.loss().value_or(0));
    result.details.insert(result.details.end(), figures.begin(), figures.end());
  }
  const ValidationSums sums = total.list_figures(by_modality, "", result.details);
  add_skip_figures(data, total.skipped, "validation_rows", result.details);
  result.loss = sums.loss().value_or(0);
  result.tokens = std::llround(sums.language().count);
  return result;
}

}  // namespace moiety
