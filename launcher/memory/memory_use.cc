#include "launcher/memory/memory_use.h"

#include <algorithm>
#include <cmath>

#include "launcher/config/preferences.h"
#include "launcher/memory/pass_memory.h"
#include "launcher/memory/teacher_memory.h"
#include "model/config/media_shape.h"
#include "runtime/math/tables.h"
#include "runtime/ops/attention/largest_logits.h"
#include "runtime/optim/offloaded_update.h"

namespace moiety {
namespace {

// Of what is not state, which lies packed. Replayed full-size steps need 3% on the median, and
// at most 19%.
constexpr double kShareOfGaps = 0.25;
constexpr double kLeastGaps = 32 << 20;

// The most experts that a rank starts with in a layer. The first group is a small one.
int64_t starting_experts(const ExpertLayout& layout) {
  return divide_up(layout.experts(), layout.ep_group(0).size());
}

// Each key head's largest logit, and the scores that those are found in.
double qk_clip_bytes(const config::Run& run, const ParameterStore& store, const Tiling& tiling) {
  if (run.optimizer().qk_clip() == 0) return 0;
  int64_t all = 0;
  int64_t most = 0;
  for (const Parameter& parameter : store.all()) {
    for (const LogitRows& rows : parameter.logit_rows) {
      all += rows.runs.count;
      most = larger(most, rows.runs.count);
    }
  }
  const int64_t length = takes_media(run.model()) ? INT32_MAX : run.data().sequence_length();
  return kWord * real(all) + real(ops::largest_logits_bytes(most, length, tiling));
}

}  // namespace

// Bytes of the optimizer's state for the routed experts.
struct MemoryModel::ExpertState {
  double on_device, on_host, saved;
  double elements;  // that the rank owns
};

MemoryModel::MemoryModel(const config::Run& run, const Resources& ranks, Purpose purpose,
                         const Axes& axes, int stage)
    : run_(run), model_(run.model()), ranks_(ranks), purpose_(purpose), axes_(axes), stage_(stage) {
  if (has_teacher(run) && stage + 1 == axes.pipeline)
    teacher_ = std::make_shared<TeacherMemory>(run, ranks, axes);
  std::map<int, double> sharded_in_unit;
  constexpr double kLevelBytes = 256 * kWord;
  std::map<int, ExpertParameters> layers;
  for (Parameter& parameter : outline_.parameters.all()) {
    if (!parameter.held) continue;
    const double size = real(element_count(parameter.shape));
    if (parameter.sharded) {
      sharded_ += size;
      largest_sharded_unit_ =
          std::max(largest_sharded_unit_, sharded_in_unit[parameter.unit] += size);
    }
    if (parameter.name != "embedding" && parameter.name != "head")
      largest_tensor_ = std::max(largest_tensor_, size);
    if (parameter.quantized()) untrained_bytes_ += kLevelBytes;
    if (parameter.of_experts()) {
      layers[parameter.placement.layer].push_back(&parameter);
      continue;
    }
    ++tensors_;
    if (!parameter.trained)
      untrained_bytes_ += value_bytes(parameter, ranks.precision, ranks.tiling);
    if (parameter.trained && parameter.always_fp32) always_fp32_ += size;
  }
  layers_ = real(std::ssize(layers));
  std::set<std::string> kinds;
  for (const auto& [layer, parameters] : layers) {
    largest_beside_experts_ =
        std::max(largest_beside_experts_, sharded_in_unit[parameters.front()->unit]);
    const std::vector<std::string> names = buffer_names(parameters);
    for (size_t index = 0; index < names.size(); ++index) {
      if (kinds.insert(names[index]).second) count_in_slot(*parameters[index]);
    }
  }
}

void MemoryModel::count_in_slot(const Parameter& parameter) {
  ++tensors_in_slot_;
  if (parameter.in_base) {
    base_slot_bytes_ += value_bytes(parameter, ranks_.precision, ranks_.tiling);
    return;
  }
  const int64_t size = element_count(parameter.shape);
  slot_ += real(size);
  if (expert_tensors_.empty() || size > *expert_tensors_.rbegin()) largest_of_experts_ = &parameter;
  expert_tensors_.insert(size);
  if (optimizer_->needs_whole_matrices(parameter)) whole_slot_ += real(size);
  if (parameter.always_fp32) always_fp32_in_slots_ += real(size);
  moved_ = std::max(moved_, kWord * real(1 + std::ssize(optimizer_->state_of(parameter))));
}

double MemoryModel::most_load(const ExpertLayout& layout) const {
  return PassMemory(run_, ranks_, purpose_, outline_, stage_).most_load(layout);
}

// The ranks that share out one expert's state.
int64_t MemoryModel::owners_of_expert(const ExpertLayout& layout) const {
  return whole_slot_ > 0 ? 1 : layout.ep_groups_in_stage();
}

// A rank owns at most one share of an expert for each expert-parallel group. Rebalancing may fill
// every slot.
MemoryModel::ExpertState MemoryModel::expert_state(const Choices& choices,
                                                   const TrainableCounts& learning,
                                                   bool after_moves) const {
  if (!trains()) return {};
  const ExpertLayout& layout = choices.layout;
  const double slots = layers_ * layout.slots_of(0);
  double held = after_moves ? slots : layers_ * real(starting_experts(layout));
  const double resident = std::floor(choices.options.resident_share * slots);
  // The groups take turns to own experts that the optimizer will not split. All that are resident
  // may be a rank's own.
  const int64_t owners = owners_of_expert(layout);
  const double owned = real(round_up(divide_up(std::llround(slot_), owners), 128));
  if (whole_slot_ > 0) {
    const int64_t in_layer = after_moves ? layout.slots_of(0) : starting_experts(layout);
    held = real(most_owned_experts(layout, in_layer, std::llround(layers_))) +
           held * (slot_ - whole_slot_) / slot_;
  }
  const double states = learning.experts.state / std::max(1.0, learning.experts.learning);
  const double master = ranks_.precision == DType::kF32 ? 0 : kWord;
  const double learns = learning.share_of_experts();
  const double of_learner = states * kWord + master;
  // Whichever slots are resident, those that learn may be among them.
  const double away = std::min(held, slots - resident);
  return {owned * of_learner * std::min(learns * held, resident),
          owned * (of_learner * std::min(learns * held, away) + master * (1 - learns) * held),
          owned * held * kWord * (1 + states * learns), owned * held};
}

double MemoryModel::tensors(const ExpertLayout& layout) const {
  return real(tensors_) + real(tensors_in_slot_) * layers_ * layout.slots_of(0);
}

double MemoryModel::buffers(const Choices& choices) const {
  const ExpertLayout& layout = choices.layout;
  // The pool rounds up each parameter's value, gradient and three tensors of state.
  const double rounding = 5 * Pool::kAlignment * tensors(layout) / 2;
  const double tables = moe_layer_count(model_) * kWord * layout.experts() * (kShareParts + 10) +
                        3 * kWord * real(layout.ep_group(0).size() + 1) * layout.slots_of(0);
  if (!trains()) return rounding + tables;
  const double clipping = qk_clip_bytes(run_, outline_.parameters, ranks_.tiling);
  if (layout.ranks() == 1) return rounding + tables + clipping;
  // The collectives' workspace has the largest bucket twice, in which each rank's part is aligned.
  double workspace =
      std::max(2 * (std::min(capacity_, replicated_) + 128.0 * layout.ranks()), whole_.workspace);
  const int64_t replicas = layout.ep_groups_in_stage();
  if (replicas > 1 || layout.slots_of(0) > starting_experts(layout)) {
    for (const int64_t size : expert_tensors_) {
      const int64_t experts = smaller(experts_in_bucket(size), layout.slots_of(0));
      workspace =
          std::max(workspace, 2 * real(experts * (size + 64 * int64_t{layout.stage_size()})));
    }
  }
  // Each round of a bucket has three tables, with a line for each shard, until the last has
  // arrived.
  const double of_experts = real(tensors_in_slot_) * layers_ * layout.slots_of(0) * real(replicas);
  const double buckets = real(tensors_) + replicated_ / capacity_;
  const double rounds = of_experts + buckets + whole_.rounds;
  const double lines =
      (1 + replicated_ / capacity_ + (axes_.shards_weights ? model_.layers() : 0)) *
          layout.stage_size() +
      whole_.rounds * real(tensors_) / 4;
  return rounding + tables + clipping + kWord * workspace + 3 * Pool::kAlignment * rounds +
         2 * ops::kTableLineBytes * lines;
}

// The update, the gradient's norm, the moving of experts and the loading of weights.
double MemoryModel::between_passes(const Choices& choices, bool with_moves) const {
  const ExpertLayout& layout = choices.layout;

  double bytes = 0;
  if (model_.has_pretrained() || takes_media(model_) || is_on(run_.lora()))
    bytes = 2 * kWord * std::max(slot_, largest_tensor_);
  if (!trains()) return bytes;
  if (with_moves && choices.options.resident_share == 1)
    bytes = std::max(bytes, base_slot_bytes_ * layout.slots_of(0));
  const double owned = replicated_ / layout.stage_size() +
                       layers_ * slot_ * layout.slots_of(0) / layout.ep_groups_in_stage();
  // The tables of the update and of the norm, and the norm's partial sums.
  bytes = std::max(bytes, 3 * Pool::kAlignment + ops::kTableLineBytes * tensors(layout) +
                              kWord * owned / kernels::kFlatWidth);
  const double scratch =
      whole_.scratch_bytes(layout.slots_of(0), ranks_.precision, ranks_.tiling, ranks_.workers);
  bytes = std::max(bytes, scratch);
  const int64_t owners = owners_of_expert(layout);
  if (choices.options.resident_share < 1 && largest_of_experts_ != nullptr) {
    return std::max(bytes, scratch + real(offloaded_update_bytes(
                                         *optimizer_, *largest_of_experts_,
                                         divide_up(*expert_tensors_.rbegin(), owners) + 64,
                                         ranks_.precision, choices.options.offloaded_batch_bytes)));
  }
  // A layer's arriving state lies beside its leaving state.
  return std::max(bytes, with_moves ? moved_ * slot_ * layout.slots_of(0) / real(owners) : 0);
}

// In place of all its weights and gradients, a rank has its shards, three units' weights and two's
// gradients.
void MemoryModel::shard_weights(MemoryUse& use, const Choices& choices,
                                const TrainableCounts& learning, const ExpertState& at_start,
                                const ExpertState& at_worst) const {
  const ExpertLayout& layout = choices.layout;
  const double stored = real(size_of(ranks_.precision));
  const auto spared = [&](double elements) {
    return elements - std::min(elements, elements / layout.stage_size() + whole_.beyond_share);
  };
  const double units = model_.layers() + model_.mtp().layers();
  double unit = largest_sharded_unit_;
  use.weights -= stored * spared(sharded_);
  use.gradients -= kWord * spared(learning.replicated.sharded);
  if (layout.ep_groups_in_stage() > 1 && choices.options.resident_share == 1) {
    const double layer = (slot_ - always_fp32_in_slots_) * layout.slots_of(0);
    const double learns = learning.share_of_experts();
    unit = std::max(unit, largest_beside_experts_ + layer);
    use.weights += stored * (at_start.elements - layers_ * layer);
    use.gradients +=
        kWord * (std::min(at_start.elements, learns * layers_ * layer) - learns * layers_ * layer);
    use.uneven_load += (stored + kWord) * (at_worst.elements - at_start.elements);
  }
  use.weights += std::min(3.0, units) * stored * unit;
  use.gradients += std::min(2.0, units) * kWord * unit;
}

// All but what depends on the passes.
MemoryUse MemoryModel::use_in_stage(const Choices& choices, const TrainableCounts& learning) const {
  const ExpertLayout& layout = choices.layout;
  const double stored = real(size_of(ranks_.precision));
  const double gradient = trains() ? kWord : 0;
  const double master = ranks_.precision == DType::kF32 ? 0 : gradient;

  const double slots = layers_ * layout.slots_of(0);
  const bool offloads = choices.options.resident_share < 1;
  const double resident = std::floor(choices.options.resident_share * slots);
  const double staged = offloads ? std::min(2.0, layers_) * layout.slots_of(0) : 0;
  const double experts_learn = learning.share_of_experts();
  const double learns = learning.replicated.learning;
  const bool moves = trains() && run_.parallel().rebalance_every() > 0;
  const ExpertState at_start = expert_state(choices, learning, false);
  const ExpertState at_worst = expert_state(choices, learning, moves);

  MemoryUse use;
  use.weights = stored * (replicated_ + slot_ * (resident + staged)) +
                (kWord - stored) * (always_fp32_ + always_fp32_in_slots_ * (resident + staged)) +
                untrained_bytes_ + base_slot_bytes_ * (resident + staged);
  use.gradients = gradient * (learns + slot_ * (std::min(experts_learn * slots, resident) +
                                                (experts_learn > 0 ? staged : 0)));
  // A rank's share of what is replicated, and more if a whole matrix does not divide.
  const double owned = 1.0 / layout.stage_size();
  const double beyond =
      std::min(whole_.owned, learning.replicated.whole) - learning.replicated.whole * owned;
  use.optimizer = (gradient * learning.replicated.state + master * learns) * owned +
                  (gradient + master) * beyond + at_start.on_device;
  use.buffers = buffers(choices);
  use.uneven_load = at_worst.on_device - at_start.on_device;
  if (axes_.shards_weights) shard_weights(use, choices, learning, at_start, at_worst);

  use.on_host = (kWord - stored) * always_fp32_in_slots_ * (slots - resident) +
                slot_ * (stored * (slots - resident) +
                         gradient * std::min(experts_learn * slots, slots - resident)) +
                at_worst.on_host +
                master * (learning.replicated.frozen * owned +
                          std::min(whole_.owned, learning.replicated.frozen));
  use.on_host +=
      base_slot_bytes_ * (slots - resident + (offloads && moves ? layout.slots_of(0) + 2 : 0));
  // While experts change places, some are in both.
  if (offloads && moves)
    use.on_host += slot_ * (2 * (stored + kWord + moved_) +
                            moved_ * layout.slots_of(0) / real(owners_of_expert(layout)));
  if (stages_.size() > 1)
    use.on_host +=
        2 * master * std::max({slot_, capacity_, std::min(whole_.owned, largest_tensor_)});
  if (use.on_host > 0) use.on_host += use.on_host / 64 + use.buffers;

  const double saved = gradient * (replicated_ + learning.replicated.state) * owned +
                       gradient * (whole_.beyond_share + beyond) + at_worst.saved;
  if (choices.saves_in_background) use.save_copy = saved;
  // The cosines keep a gradient for each modality, which is a third of the state.
  const config::Diagnostics& diagnostics = run_.diagnostics();
  if (diagnostics.every() > 0 && diagnostics.gradient_cosines() && takes_media(model_))
    use.diagnostics = saved;
  return use;
}

MemoryUse MemoryModel::use(const Choices& choices, double load_limit) const {
  std::vector<MemoryUse> stages;
  for (const TrainableCounts& learning : stages_) stages.push_back(use_in_stage(choices, learning));
  // The device and the host may be fullest in different stages.
  MemoryUse use = std::ranges::max(stages, {}, &MemoryUse::peak);
  for (const auto part : {&MemoryUse::on_host, &MemoryUse::save_copy, &MemoryUse::diagnostics})
    use.*part = std::ranges::max(stages, {}, part).*part;

  const ExpertLayout& layout = choices.layout;
  const PassMemory passes(run_, ranks_, purpose_, outline_, stage_);
  use.samples = passes.samples(choices);
  const double even =
      layout.experts() == 0
          ? 1
          : real(starting_experts(layout) * layout.ep_group(0).size()) / layout.experts();
  const bool moves =
      run_.parallel().rebalance_every() > 0 && layout.ep_groups_in_stage() < layout.stage_size();
  use.activations = std::max(passes.peak(choices, std::min(even, load_limit), false),
                             between_passes(choices, false));
  const double at_worst = std::max(
      {use.activations, passes.peak(choices, load_limit, true), between_passes(choices, moves)});
  use.uneven_load += at_worst - use.activations;
  if (teacher_) teacher_->add_to(use, choices);
  use.gaps = kLeastGaps + kShareOfGaps * (use.activations + use.uneven_load);
  return use;
}

}  // namespace moiety
