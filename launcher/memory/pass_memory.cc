#include "launcher/memory/pass_memory.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "launcher/config/gpu_settings.h"
#include "launcher/config/preferences.h"
#include "launcher/memory/paths.h"
#include "model/config/media_shape.h"

namespace moiety {
namespace {

GroupShape largest_group(const ExpertLayout& layout) {
  GroupShape largest;
  for (int index = 0; index < layout.ep_groups(); ++index) {
    const Range group = layout.ep_group(index);
    std::map<int, int64_t> ranks_by_host;
    for (auto rank = static_cast<int>(group.begin); rank < group.end; ++rank)
      ++ranks_by_host[layout.host_of(rank)];
    const int64_t hosts = std::ssize(ranks_by_host);
    largest.ranks = larger(largest.ranks, group.size());
    largest.hosts = larger(largest.hosts, hosts);
    if (hosts == 1 || hosts == group.size()) continue;
    // The relays of the host with the fewest ranks have the most senders.
    int64_t fewest = group.size();
    for (const auto& [host, ranks] : ranks_by_host) fewest = smaller(fewest, ranks);
    int64_t senders = 0;
    for (const auto& [host, ranks] : ranks_by_host) senders += divide_up(ranks, fewest);
    largest.senders = larger(largest.senders, senders);
  }
  return largest;
}

// Rows of JSONL, tables, tar files and saved data sets attend separately. A plan reads no data, so
// it goes by their names.
bool may_have_short_documents(const config::Run& run) {
  const auto may_have_rows = [](const config::Source& source) {
    const std::string path = absl::AsciiStrToLower(source.path());
    const auto is_in_path = [&](const char* part) { return absl::StrContains(path, part); };
    std::error_code unknown;
    return std::ranges::any_of(std::array{"json", ".tar", ".parquet", ".arrow"}, is_in_path) ||
           path.ends_with('*') || std::filesystem::is_directory(source.path(), unknown);
  };
  return run.data().isolate_documents() || takes_media(run.model()) || uses_dpo(run) ||
         std::ranges::any_of(run.data().train(), may_have_rows) ||
         std::ranges::any_of(run.data().validation(), may_have_rows);
}

// The most that a forward pass and the backward pass beside it hold together, given their
// Decoder::costs_so_far. Backward is done with a block two turns after its last one there.
double peak_of_pair(const std::vector<Cost>& forward, const std::vector<Cost>& backward) {
  double most = 0;
  size_t left = backward.size() - 1;
  for (size_t next = 1; next < forward.size(); ++next) {
    const auto has_left = [&](double turns_ago) {
      return left > 0 && backward.back().turns - backward[left - 1].turns + turns_ago <=
                             forward[next - 1].turns;
    };
    while (has_left(2)) --left;
    const double staggered =
        has_left(0) ? std::min(forward[next].staggered, backward[left].staggered) : 0;
    most = std::max(most, forward[next].peak() + backward[left].peak() - staggered -
                              std::min(forward[next].transient, backward[left].transient));
  }
  return most;
}

// The most that a backward pass adds to what was saved, if all its weight gradients wait.
double growth_to_inputs(const std::vector<Cost>& so_far) {
  const Cost& all = so_far.back();
  double most = 0;
  for (size_t block = 1; block < so_far.size(); ++block) {
    most = std::max(most, all.saved_if_deferred - so_far[block - 1].saved_if_deferred -
                              (all.saved_for_inputs - so_far[block].saved_for_inputs));
  }
  return most;
}

}  // namespace

Workload training_workload(const config::Run& run, const ModelOutline& outline,
                           const Resources& ranks, const Choices& choices, ItemCounts items) {
  const auto is_fused = [&run, &ranks](const AttentionSite& site) {
    return ranks.gpu_capability > 0 &&
           attention_is_fused(run, ranks.precision, {ranks.gpu_capability}, site);
  };
  Tiling tiling = ranks.tiling;  // `plan` has no device to ask
  if (ranks.gpu_capability > 0) {
    const cuda::GroupedKernel kernel =
        grouping_of(run, outline.parameters, ranks.precision, {ranks.gpu_capability}).kernel;
    tiling.grouped_gemm = kernel != cuda::GroupedKernel::kNone;
    tiling.fused_gemm = kernel == cuda::GroupedKernel::kHopper;
  }
  return {.sequences = choices.micro_batch,
          .length = run.data().sequence_length(),
          .items = items,
          .packed = may_have_short_documents(run),
          .keeps_expert_outputs = run.model().router().top_k() > 1 && run.loss().diversity() != 0,
          .precision = ranks.precision,
          .tiling = tiling,
          .workers = ranks.workers,
          .is_fused = is_fused,
          .repeatable = run.gpu().attention() == config::Gpu::REPEATABLE,
          .ragged = fast_paths_of(run.gpu()).attention_limits(ranks.gpu_capability).ragged,
          .options = choices.options,
          .group = largest_group(choices.layout),
          .context = choices.layout.axes().context,
          .reads_whole_sequences = uses_dpo(run) || run.model().heads().classes() > 0 ||
                                   run.model().heads().actions() > 0,
          .items_in_sequence = items.sides};
}

double PassMemory::most_load(const ExpertLayout& layout) const {
  if (purpose_.kind == Purpose::Kind::kGeneration) return 1;
  const GroupShape group = largest_group(layout);
  const double k = model_.router().top_k();
  const double slots = layout.slots_of(layout.ranks() - 1);
  const double in_small_group =
      real(layout.ep_group(0).size()) * std::min<double>(k, layout.slots_of(0)) / k;
  return std::max(
      {1.0, real(group.ranks) * std::min(k, slots) / k, in_small_group, real(group.senders)});
}

// What any pass takes beyond the model's own cost.
double PassMemory::for_lora(const Choices& choices, double load) const {
  if (!is_on(run_.lora())) return 0;
  Workload work = training_workload(run_, outline_, ranks_, choices, purpose_.items);
  work.load = load;
  if (purpose_.kind == Purpose::Kind::kGeneration) {
    work.sequences = purpose_.prompts * (is_latent(model_) ? heads_of(model_).queries : 1);
    work.length = purpose_.prompt_length;
  }
  return lora_cost(outline_.parameters, model_, work, choices.layout.slots_of(0)).scratch;
}

// The cache, and the pass over the prompts. Their heads' answers may use the library's attention.
double PassMemory::generation(Workload pass) const {
  pass.sequences = purpose_.prompts;
  pass.length = purpose_.prompt_length;
  pass.packed = true;
  const double for_heads = outline_.decoder.cost(pass).peak();
  pass.is_fused = Workload().is_fused;
  const Cost cached = outline_.decoder.cost(pass);
  // A position also has its modality, its scores and its angles, and each prompt its logits.
  const Heads heads = heads_of(model_);
  const double position =
      real(purpose_.prompts) * (cached.cache + kWord) +
      4 * kWord * real(larger(heads.keys, ranks_.workers) + heads.size) +
      (is_latent(model_) ? 2 * kWord * real(heads.queries * ranks_.workers) : 0);
  return std::max(for_heads, cached.peak()) + real(purpose_.cache_length) * position +
         real(purpose_.prompts) * (kWord * model_.vocabulary() + cached.state);
}

// What passes between two chunks.
double PassMemory::boundary(const Workload& work) const {
  Workload own = work;
  outline_.decoder.embedding().add_context(own);
  return (own.tokens() + real(own.sequences * own.items_in_sequence * own.context_rows)) *
         own.bytes(model_.width());
}

// One pass through all of the stage's chunks.
double PassMemory::alone(const Axes& axes, const Workload& work) const {
  if (axes.pipeline == 1) return outline_.decoder.cost(work).peak();
  Cost cost;
  for (int chunk = stage_; chunk < axes.chunks(); chunk += axes.pipeline)
    cost.then(outline_.decoder.cost(work, axes.units_of(chunk)))
        .then({.saved = work.if_backward(2 * boundary(work))});
  return cost.peak() + 2 * boundary(work);
}

// The fullest moment of a step, at which several micro-batches wait for their backward passes.
double PassMemory::in_pipeline(const Choices& choices, const Workload& work) const {
  using Kind = PipelineAction::Kind;
  const Axes& axes = choices.layout.axes();
  if (axes.pipeline == 1 && !choices.options.pairs) return alone(axes, work);
  const PipelineShape shape = choices.pipeline(run_);
  // Any features that pass through, and the ids and positions.
  const double beside = boundary(work) - work.tokens() * work.bytes(model_.width()) +
                        12 * kWord * work.unshared().tokens();
  const auto costs_of = [&](int chunk, const Workload& own) {
    std::vector<Cost> so_far = outline_.decoder.costs_so_far(own, axes.units_of(chunk));
    for (Cost& cost : so_far) cost.saved += beside;
    return so_far;
  };
  Workload in_pair = work;
  in_pair.options.holds_first_gradients = false;
  std::map<int, Cost> costs;
  std::map<int, double> growth;
  for (int chunk = stage_; chunk < axes.chunks(); chunk += axes.pipeline) {
    const std::vector<Cost> so_far = costs_of(chunk, work);
    costs[chunk] = so_far.back();
    growth[chunk] = growth_to_inputs(so_far);
  }
  double held = 0;
  double most = 0;
  int64_t heads = 0;  // that have run, and hold what Head::cost calls scratch
  const int last = axes.chunks() - 1;
  const double of_head = outline_.decoder.head().cost(work).scratch;
  const std::vector<PipelineAction> actions = actions_of_stage(shape.shortened(), stage_);
  std::map<std::pair<int, int>, double> of_pairs;
  for (size_t index = 0; index < actions.size(); ++index) {
    const PipelineAction& action = actions[index];
    const Cost& cost = costs.at(action.chunk);
    if (action.paired) {
      const int other = actions[++index].chunk;
      const auto [peak, is_new] = of_pairs.try_emplace({action.chunk, other});
      if (is_new)
        peak->second = peak_of_pair(costs_of(action.chunk, in_pair), costs_of(other, in_pair));
      held -= costs.at(other).saved;
      if (other == last) --heads;
      most = std::max(most, held + peak->second + real(heads) * of_head);
      held += cost.saved;
      if (action.chunk == last) ++heads;
      continue;
    }
    const bool at_head = action.chunk == last && action.kind != Kind::kToWeights;
    if (action.kind == Kind::kForward) held += cost.saved;
    const double grown = action.kind == Kind::kToInputs ? growth.at(action.chunk) : 0;
    if (at_head && action.kind != Kind::kForward) --heads;
    most = std::max(most, held + grown + cost.scratch + real(heads) * of_head);
    if (at_head && action.kind == Kind::kForward) ++heads;
    if (action.kind == Kind::kBackward) held -= cost.saved;
    const double while_waiting = cost.saved_if_deferred - cost.saved_for_inputs;
    if (action.kind == Kind::kToInputs) held += while_waiting;
    if (action.kind == Kind::kToWeights) held -= cost.saved + while_waiting;
  }
  if (axes.pipeline == 1) return most;
  // Messages that have come early, or have yet to leave.
  const int64_t early = axes.chunks() == axes.pipeline
                            ? smaller(shape.micro_batches, shape.ahead(0) + 1)
                            : shape.largest_round() +
                                  larger(0, shape.largest_round() - axes.pipeline) +
                                  (shape.pairs ? 4 : 2);
  return most + real(early + 3) * boundary(work);
}

double PassMemory::fullest_pass(const Choices& choices, double load, bool worst_routing) const {
  const ExpertLayout& layout = choices.layout;
  Workload training = training_workload(run_, outline_, ranks_, choices, purpose_.items);
  training.load = load;
  training.worst_routing = worst_routing;
  // The other passes take a whole micro-batch at once, under the limit on rows that a half has.
  Workload whole = training;
  whole.options.halves = whole.keeps_expert_outputs = whole.with_backward = false;
  if (purpose_.kind == Purpose::Kind::kGeneration) return generation(whole);
  if (choices.options.halves && load < most_load(layout)) {
    whole.load *= real(divide_up(choices.micro_batch, 2)) / real(choices.micro_batch);
  }
  double bytes = alone(layout.axes(), whole);
  if (purpose_.trains()) bytes = std::max(bytes, in_pipeline(choices, training));
  if (purpose_.trains() && run_.diagnostics().every() > 0) {
    Workload probing = whole;
    probing.keeps_expert_outputs = model_.router().top_k() > 1;
    const double widened = kWord * whole.tokens() * model_.width();
    bytes = std::max(bytes, alone(layout.axes(), probing) + widened);
  }
  if (model_.heads().contrastive_width() == 0) return bytes;
  // The contrastive loss's passes. Every rank has all embeddings, and its own scores.
  whole.with_backward = purpose_.trains();
  const double pairs = real(larger(run_.train().global_batch(), purpose_.validation_samples));
  const double own = real(larger(256, choices.samples(run_)));
  return std::max(bytes, alone(layout.axes(), whole)) +
         kWord * pairs * (4.0 * model_.heads().contrastive_width() + std::min(own, pairs));
}

double PassMemory::peak(const Choices& choices, double load, bool worst_routing) const {
  return fullest_pass(choices, load, worst_routing) + for_lora(choices, load);
}

// A rank holds its whole share of a step, and reads the next one meanwhile.
double PassMemory::samples(const Choices& choices) const {
  if (!purpose_.trains()) return 0;
  // A token has an id, a target, a weight and a modality, in lists that grow by doubling.
  constexpr double kTokenBytes = 2 * 13;
  constexpr double kSampleBytes = 256;
  double each =
      kSampleBytes + kTokenBytes * real(purpose_.items.sides * run_.data().sequence_length());
  for (const Modality modality : kMedia) {
    const MediaShape shape(model_, modality);
    if (shape.enabled())
      each += kWord * real(shape.patches(shape.most_frames()) * shape.patch_width());
  }
  return 2 * each * real(choices.samples(run_));
}

}  // namespace moiety
