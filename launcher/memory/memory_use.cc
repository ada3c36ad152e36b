#include "launcher/memory/memory_use.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "launcher/memory/paths.h"
#include "model/config/media_shape.h"
#include "model/decoder/parameter_counts.h"
#include "parallel/sharding/buckets.h"
#include "runtime/kernels/team.h"
#include "runtime/optim/host_update.h"

namespace moiety {
namespace {

constexpr double kFp32Bytes = 4;
// Of what is not state, which lies packed. Replayed full-size steps need 3% on the median, and
// at most 19%.
constexpr double kShareOfGaps = 0.25;
constexpr double kLeastGaps = 32 << 20;

double as_real(int64_t value) { return static_cast<double>(value); }

Neighbourhood largest_neighbourhood(const ExpertLayout& layout) {
  Neighbourhood largest;
  for (int index = 0; index < layout.ep_groups(); ++index) {
    const Range set = layout.ep_group(index);
    std::map<int, int64_t> ranks_by_host;
    for (auto rank = static_cast<int>(set.begin); rank < set.end; ++rank)
      ++ranks_by_host[layout.host_of(rank)];
    const int64_t hosts = std::ssize(ranks_by_host);
    largest.peers = larger(largest.peers, set.size());
    largest.hosts = larger(largest.hosts, hosts);
    if (hosts == 1 || hosts == set.size()) continue;
    // The relays of the host with the fewest ranks have the most senders.
    int64_t fewest = set.size();
    for (const auto& [host, ranks] : ranks_by_host) fewest = smaller(fewest, ranks);
    int64_t senders = 0;
    for (const auto& [host, ranks] : ranks_by_host) senders += divide_up(ranks, fewest);
    largest.senders = larger(largest.senders, senders);
  }
  return largest;
}

// Rows of JSONL or tar files attend separately. A plan reads no data, so it goes by their names.
bool may_have_short_documents(const config::Run& run) {
  const auto may_have_rows = [](const config::Source& source) {
    const std::string path = absl::AsciiStrToLower(source.path());
    return absl::StrContains(path, "json") || absl::StrContains(path, ".tar") ||
           path.ends_with('*');
  };
  return run.data().isolate_documents() || takes_media(run.model()) ||
         std::ranges::any_of(run.data().train(), may_have_rows) ||
         std::ranges::any_of(run.data().validation(), may_have_rows);
}

// The most experts that a rank starts with in a layer. The first set is a small one.
int64_t starting_experts(const ExpertLayout& layout) {
  return divide_up(layout.experts(), layout.ep_group(0).size());
}

}  // namespace

// Bytes of the optimizer's state for the routed experts.
struct MemoryModel::ExpertState {
  double on_device, on_host, saved;
};

MemoryModel::MemoryModel(const config::Run& run, const Resources& ranks, Work work)
    : run_(run), model_(run.model()), ranks_(ranks), work_(work), stages_(learning_in_stages(run)) {
  for (const auto& [name, shape] : replicated_parameters(model_)) {
    const double size = as_real(element_count(shape));
    replicated_ += size;
    if (shape.size() == 1 || name.ends_with("router.weight")) always_fp32_ += size;
    if (name != "embedding" && name != "head") largest_tensor_ = std::max(largest_tensor_, size);
    ++tensors_;
  }
}

double MemoryModel::most_load(const ExpertLayout& layout) const {
  if (work_.kind == Work::Kind::kGeneration) return 1;
  const Neighbourhood set = largest_neighbourhood(layout);
  const double k = model_.router().top_k();
  const double slots = layout.slots_of(layout.ranks() - 1);
  const double in_small_set =
      as_real(layout.ep_group(0).size()) * std::min<double>(k, layout.slots_of(0)) / k;
  return std::max(
      {1.0, as_real(set.peers) * std::min(k, slots) / k, in_small_set, as_real(set.senders)});
}

// A rank owns at most one part in `sets` of an expert that it holds. Rebalancing may fill every
// slot.
MemoryModel::ExpertState MemoryModel::expert_state(const Choices& choices, const Learning& learning,
                                                   bool after_moves) const {
  if (!trains()) return {};
  const ExpertLayout& layout = choices.layout;
  const double layers = moe_layer_count(model_);
  const double slots = layers * layout.slots_of(0);
  const double held = after_moves ? slots : layers * as_real(starting_experts(layout));
  const double resident = std::floor(choices.options.resident_share * slots);
  const double owned = as_real(round_up(divide_up(expert_size(model_), layout.ep_groups()), 128));
  const double master = ranks_.precision == DType::kF32 ? 0 : kFp32Bytes;
  const double learns = learning.share_of_experts;
  const double of_learner = 2 * kFp32Bytes + master;
  // Whichever slots are resident, those that learn may be among them.
  const double away = std::min(held, slots - resident);
  return {owned * of_learner * std::min(learns * held, resident),
          owned * (of_learner * std::min(learns * held, away) + master * (1 - learns) * held),
          owned * held * kFp32Bytes * (1 + 2 * learns)};
}

double MemoryModel::buffers(const Choices& choices, const Learning& learning) const {
  const ExpertLayout& layout = choices.layout;
  const double layers = moe_layer_count(model_);
  // The pool rounds up each parameter's value, gradient and three tensors of state.
  const double rounding =
      5 * Pool::kAlignment * (as_real(tensors_) + 2 * layers * layout.slots_of(0)) / 2;
  const double tables =
      layers * kFp32Bytes * layout.experts() * (kShareParts + 10) +
      3 * kFp32Bytes * as_real(layout.ep_group(0).size() + 1) * layout.slots_of(0);
  if (!trains() || layout.ranks() == 1) return rounding + tables;
  // The inbox for the largest bucket of gradients, in which each holder's part is aligned.
  const double learns = replicated_ - learning.frozen_replicated;
  double bucket = std::min(as_real(bucket_capacity(std::llround(replicated_))), learns) +
                  128.0 * layout.ranks();
  const bool has_replicas = layout.ep_groups() > 1 || layout.slots_of(0) > starting_experts(layout);
  if (has_replicas && learning.share_of_experts > 0 && layers > 0) {
    for (const int64_t size : {expert_size(model_) / 3, 2 * expert_size(model_) / 3}) {
      const int64_t experts = smaller(experts_in_bucket(size), layout.slots_of(0));
      bucket = std::max(bucket, as_real(experts * (size + 64 * int64_t{layout.ranks()})));
    }
  }
  return rounding + tables + kFp32Bytes * bucket;
}

// The update, the gradient's norm, the moving of experts and the loading of weights.
double MemoryModel::between_passes(const Choices& choices, bool with_moves) const {
  const ExpertLayout& layout = choices.layout;
  const double slot = moe_layer_count(model_) > 0 ? as_real(expert_size(model_)) : 0;
  double bytes = 0;
  if (model_.has_pretrained() || takes_media(model_))
    bytes = 2 * kFp32Bytes * std::max(slot, largest_tensor_);
  if (!trains()) return bytes;
  const double owned = replicated_ / layout.ranks() +
                       moe_layer_count(model_) * slot * layout.slots_of(0) / layout.ep_groups();
  bytes = std::max(bytes, 2 * kFp32Bytes * owned / kernels::kFlatWidth);
  if (choices.options.resident_share < 1) {
    const int64_t largest_shard = divide_up(2 * expert_size(model_) / 3, layout.ep_groups()) + 64;
    return std::max(bytes, as_real(host_update_bytes(largest_shard, ranks_.precision)));
  }
  // A layer's arriving state lies beside its leaving state.
  return std::max(bytes,
                  with_moves ? 3 * kFp32Bytes * slot * layout.slots_of(0) / layout.ep_groups() : 0);
}

// The cache, and the pass over the prompts. Their heads' answers may use the library's attention.
double MemoryModel::generation(PassShape pass) const {
  pass.sequences = work_.prompts;
  pass.length = work_.prompt_length;
  pass.packed = true;
  const double for_heads = pass_bytes(model_, pass);
  pass.is_fused = [](const Heads*) { return false; };
  const Heads heads = heads_of(model_);
  const double cached =
      as_real(2 * heads.key_width() * model_.layers() * size_of(ranks_.precision));
  // A position also has its scores and its angles, and each prompt its logits.
  const double position = as_real(work_.prompts) * (cached + kFp32Bytes) +
                          4 * kFp32Bytes * as_real(larger(heads.keys, ranks_.workers) + heads.size);
  return std::max(for_heads, pass_bytes(model_, pass)) + as_real(work_.cache_length) * position +
         kFp32Bytes * as_real(work_.prompts) * model_.vocabulary();
}

double MemoryModel::passes(const Choices& choices, double load, bool worst_routing) const {
  const bool several_choices = model_.router().top_k() > 1;
  const ExpertLayout& layout = choices.layout;
  const bool contrasts = model_.heads().contrastive_width() > 0;
  const PassShape training{
      .precision = ranks_.precision,
      .tiling = ranks_.tiling,
      .workers = ranks_.workers,
      .is_fused =
          [&](const Heads* heads) {
            return ranks_.gpu_capability > 0 &&
                   attention_is_fused(run_, ranks_.precision, {ranks_.gpu_capability}, heads);
          },
      .repeatable = run_.gpu().attention() == config::Gpu::REPEATABLE,
      .sequences = choices.micro_batch,
      .length = run_.data().sequence_length(),
      .items = work_.items,
      .packed = may_have_short_documents(run_),
      .keeps_expert_outputs = several_choices && run_.loss().diversity() != 0,
      .with_backward = true,
      .holds_first_gradients =
          run_.parallel().overlap() && layout.ranks() > 1 && !takes_media(model_) && !contrasts,
      .options = choices.options,
      .set = largest_neighbourhood(layout),
      .load = load,
      .worst_routing = worst_routing};

  // The other passes take a whole micro-batch at once, under the limit on rows that a half has.
  PassShape whole = training;
  whole.options.halves = whole.keeps_expert_outputs = whole.with_backward = false;
  if (work_.kind == Work::Kind::kGeneration) return generation(whole);
  if (choices.options.halves && load < most_load(layout)) {
    whole.load *= as_real(divide_up(choices.micro_batch, 2)) / as_real(choices.micro_batch);
  }
  double bytes = pass_bytes(model_, whole);
  if (trains()) bytes = std::max(bytes, pass_bytes(model_, training));
  if (trains() && run_.diagnostics().every() > 0) {
    PassShape probing = whole;
    probing.keeps_expert_outputs = several_choices;
    const double widened = kFp32Bytes * as_real(whole.sequences * whole.length) * model_.width();
    bytes = std::max(bytes, pass_bytes(model_, probing) + widened);
  }
  if (!contrasts) return bytes;
  // The text's side of a pair is never recomputed. Every rank has all embeddings, and its own
  // scores.
  whole.with_backward = trains();
  if (whole.options.recompute == ExecutionOptions::Recompute::kBlocks)
    whole.options.recompute = ExecutionOptions::Recompute::kNothing;
  const double pairs = as_real(larger(run_.train().global_batch(), work_.validation_samples));
  const double own =
      std::max(256.0, as_real(divide_up(run_.train().global_batch(), layout.ranks())));
  return std::max(bytes, pass_bytes(model_, whole)) +
         kFp32Bytes * pairs * (4.0 * model_.heads().contrastive_width() + std::min(own, pairs));
}

// A rank holds its whole share of a step, and reads the next one meanwhile.
double MemoryModel::samples(const ExpertLayout& layout) const {
  if (!trains()) return 0;
  // A token has an id, a target, a weight and a modality, in lists that grow by doubling.
  constexpr double kTokenBytes = 2 * 13;
  constexpr double kSampleBytes = 256;
  const double each = kSampleBytes + kTokenBytes * run_.data().sequence_length() +
                      kFp32Bytes * media_cost(model_, work_.items).decoded;
  return 2 * each * as_real(divide_up(run_.train().global_batch(), layout.ranks()));
}

// All but what depends on the passes.
MemoryUse MemoryModel::use_in_stage(const Choices& choices, const Learning& learning) const {
  const ExpertLayout& layout = choices.layout;
  const double stored = as_real(size_of(ranks_.precision));
  const double gradient = trains() ? kFp32Bytes : 0;
  const double master = ranks_.precision == DType::kF32 ? 0 : gradient;
  const double layers = moe_layer_count(model_);
  const double slot = as_real(expert_size(model_));
  const double slots = layers * layout.slots_of(0);
  const bool offloads = choices.options.resident_share < 1;
  const double resident = std::floor(choices.options.resident_share * slots);
  const double staged = offloads ? std::min(2.0, layers) * layout.slots_of(0) : 0;
  const double experts_learn = learning.share_of_experts;
  const double learns = replicated_ - learning.frozen_replicated;
  const bool moves = trains() && run_.parallel().rebalance_every() > 0;
  const ExpertState at_start = expert_state(choices, learning, false);
  const ExpertState at_worst = expert_state(choices, learning, moves);

  MemoryUse use;
  use.weights =
      stored * (replicated_ + slot * (resident + staged)) + (kFp32Bytes - stored) * always_fp32_;
  use.gradients = gradient * (learns + slot * (std::min(experts_learn * slots, resident) +
                                               (experts_learn > 0 ? staged : 0)));
  use.optimizer = (2 * gradient + master) * learns / layout.ranks() + at_start.on_device;
  use.buffers = buffers(choices, learning);
  use.uneven_load = at_worst.on_device - at_start.on_device;

  use.on_host = slot * (stored * (slots - resident) +
                        gradient * std::min(experts_learn * slots, slots - resident)) +
                at_worst.on_host + master * learning.frozen_replicated / layout.ranks();
  // While experts change places, some are in both.
  if (offloads && moves)
    use.on_host += slot * (2 * (stored + 4 * kFp32Bytes) +
                           3 * kFp32Bytes * layout.slots_of(0) / layout.ep_groups());
  if (stages_.size() > 1)
    use.on_host += 2 * master * std::max(slot, as_real(bucket_capacity(std::llround(replicated_))));
  if (use.on_host > 0) use.on_host += use.on_host / 64 + use.buffers;

  const double saved = gradient * (replicated_ + 2 * learns) / layout.ranks() + at_worst.saved;
  if (choices.saves_in_background) use.save_copy = saved;
  // The cosines keep a gradient for each modality, which is a third of the state.
  const config::Diagnostics& diagnostics = run_.diagnostics();
  if (diagnostics.every() > 0 && diagnostics.gradient_cosines() && takes_media(model_))
    use.diagnostics = saved;
  return use;
}

MemoryUse MemoryModel::use(const Choices& choices, double load_limit) const {
  MemoryUse use;
  MemoryUse on_host;
  for (const Learning& learning : stages_) {
    const MemoryUse stage = use_in_stage(choices, learning);
    use = std::ranges::max(use, stage, {}, &MemoryUse::peak);
    on_host.on_host = std::max(on_host.on_host, stage.on_host);
    on_host.save_copy = std::max(on_host.save_copy, stage.save_copy);
    on_host.diagnostics = std::max(on_host.diagnostics, stage.diagnostics);
  }
  use.on_host = on_host.on_host;
  use.save_copy = on_host.save_copy;
  use.diagnostics = on_host.diagnostics;

  const ExpertLayout& layout = choices.layout;
  use.samples = samples(layout);
  const double even =
      layout.experts() == 0
          ? 1
          : as_real(starting_experts(layout) * layout.ep_group(0).size()) / layout.experts();
  const bool moves = run_.parallel().rebalance_every() > 0 && layout.ep_groups() < layout.ranks();
  use.activations =
      std::max(passes(choices, std::min(even, load_limit), false), between_passes(choices, false));
  const double at_worst = std::max(
      {use.activations, passes(choices, load_limit, true), between_passes(choices, moves)});
  use.uneven_load += at_worst - use.activations;
  use.gaps = kLeastGaps + kShareOfGaps * (use.activations + use.uneven_load);
  return use;
}

}  // namespace moiety
