#include "launcher/eval/evaluation.h"

#include <future>

#include "launcher/data/row_kind.h"
#include "launcher/data/shares.h"
#include "launcher/data/skip_counts.h"
#include "launcher/eval/validation_sums.h"
#include "model/config/media_shape.h"

namespace moiety {
namespace {

// The sums of some sources.
struct Scores {
  std::array<ValidationSums, RowKind::kCount> of_kind;
  ValidationSums retrieval;
  int64_t skipped = 0;

  void add(const Scores& other) {
    for (int kind = 0; kind < RowKind::kCount; ++kind) of_kind[kind] += other.of_kind[kind];
    retrieval += other.retrieval;
    skipped += other.skipped;
  }

  // `suffix` names the source. Returns the sums of all kinds.
  ValidationSums list_figures(bool by_modality, const std::string& suffix, Figures& figures) const {
    ValidationSums whole = retrieval;
    for (const ValidationSums& sums : of_kind) whole += sums;
    whole.list_figures(suffix, figures);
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

void score_batch(LocalModel& model, const Batch& batch, ValidationSums& sums) {
  const Objective objective{{Tensor::zeros(model.store.device(), DType::kF64, {1})}};
  Tape tape(false);
  const Tensor states = model.decoder.add_losses(tape, batch, objective);
  sums.add_answers(model.decoder, states, batch);
  sums.add_heads(model.decoder, states, batch);
  // This waits, which keeps the batch's time out of the next step's.
  sums.add_language_loss(objective.language.total.to_host<double>()[0]);
}

Scores score_source(LocalModel& model, const Dataset& data, size_t source, int64_t micro_batch,
                    const std::function<void()>& between_batches) {
  const World& world = model.world();
  const bool retrieves = data.model().heads().contrastive_width() > 0;
  const std::vector<Range> parts =
      micro_batches_of({0, data.samples_in(source)}, world, micro_batch);
  std::vector<Skip> skips;
  const auto start_reading = [&](size_t index) {
    return std::async(std::launch::async, &Dataset::sequential_batch, &data, parts[index], source,
                      &skips);
  };
  Scores scores;
  Pairs pairs;
  std::future<Batch> next = start_reading(0);
  for (size_t index = 0; index < parts.size(); ++index) {
    between_batches();
    Batch batch;
    world.together("reading validation data", [&] { batch = next.get(); });
    if (index + 1 < parts.size()) next = start_reading(index + 1);
    if (retrieves) pairs.add(model, batch);
    for (const auto& [kind, part] : split_by_kind(batch, world)) {
      score_batch(model, part, scores.of_kind[kind.number]);
    }
    model.communicator.take_time();
  }
  scores.skipped = count_validation_skips(data, source, world, skips);
  if (retrieves) {
    scores.retrieval.add_retrieval(score_retrieval(model, pairs));
    scores.retrieval.sum_over(world);
  }
  for (ValidationSums& sums : scores.of_kind) sums.sum_over(world);
  return scores;
}

}  // namespace

void Evaluation::add_to(StepReport& report) const {
  report.validation_loss = loss;
  report.extras.insert(report.extras.end(), details.begin(), details.end());
}

Evaluation evaluate(LocalModel& model, const Dataset& data, int64_t micro_batch,
                    const std::function<void()>& between_batches) {
  const bool by_modality = takes_media(data.model());
  Evaluation result{};
  Scores total;
  for (size_t source = 0; source < data.names().size(); ++source) {
    const Scores scores = score_source(model, data, source, micro_batch, between_batches);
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
  result.tokens = sums.targets();
  return result;
}

}  // namespace moiety
