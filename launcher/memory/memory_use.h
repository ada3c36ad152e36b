// The memory that a rank needs, given how its job is run. It is arithmetic alone.
#pragma once

#include <set>

#include "launcher/config/config.pb.h"
#include "launcher/config/optimizer.h"
#include "launcher/memory/trainable.h"
#include "launcher/memory/whole_matrices.h"
#include "model/config/architecture.h"
#include "parallel/pipeline/order.h"
#include "parallel/sharding/buckets.h"

namespace moiety {

// What a job does with its model, with the sizes that only its input can tell.
struct Purpose {
  enum class Kind : uint8_t { kTraining, kEvaluation, kGeneration };

  Kind kind;
  int64_t validation_samples = 0;  // of the largest source
  // All prompts go through the model at once, from one rank.
  int64_t prompts = 0, prompt_length = 0, cache_length = 0;
  ItemCounts items = {};

  static Purpose training(int64_t validation_samples = 0) {
    return {Kind::kTraining, validation_samples};
  }
  static Purpose evaluation(int64_t validation_samples) {
    return {Kind::kEvaluation, validation_samples};
  }
  static Purpose generation(int64_t prompts, int64_t prompt_length, int64_t new_tokens) {
    return {Kind::kGeneration, 0, prompts, prompt_length, prompt_length + new_tokens};
  }

  // The same work, on samples that may also hold so many images and clips.
  Purpose with(ItemCounts more) const {
    Purpose purpose = *this;
    purpose.items.cover(more);
    return purpose;
  }

  bool trains() const { return kind == Kind::kTraining; }
};

// What the choices depend on. It is the same on all ranks.
struct Resources {
  static constexpr int64_t kPlenty = INT64_MAX / 4;

  std::vector<int> hosts;  // a number for each rank
  DType precision = DType::kF32;
  Tiling tiling = kCpuTiling;
  int workers = 1;
  int gpu_capability = 0;  // times 10. 0 for the CPU, whose device memory is the host's
  // In bytes on each rank: for its device's pool, and on its host in all.
  int64_t device_bytes = kPlenty;
  int64_t host_bytes = kPlenty;
  int64_t whole_host_bytes = kPlenty;  // its share of all that the host has
};

// All that the configuration may leave open.
struct Choices {
  ExpertLayout layout;
  ExecutionOptions options = {};
  int64_t micro_batch = 1;
  bool saves_in_background = false;
  int64_t spare_host_bytes = Resources::kPlenty;  // for what only saves time

  // In a step of the replica that has most.
  int64_t samples(const config::Run& run) const {
    return divide_up(run.train().global_batch(), layout.replicas());
  }
  int64_t micro_batches(const config::Run& run) const {
    return divide_up(samples(run), micro_batch);
  }
  PipelineShape pipeline(const config::Run& run) const {
    return {layout.axes().pipeline, layout.axes().chunks(), micro_batches(run), options.splitting,
            options.pairs};
  }
};

// In bytes, on the fullest rank.
struct MemoryUse {
  // On the device, with an even load.
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;    // moments, and master weights in bf16
  double activations = 0;  // or what the work between passes takes, if that is more
  double buffers = 0;
  double teacher = 0;  // its weights
  // Beyond that: for the most load that a rank accepts and the experts that may move to it, and for
  // the gaps between tensors.
  double uneven_load = 0;
  double gaps = 0;

  // On the host.
  double on_host = 0;    // its pool: experts that are not resident, and frozen master weights
  double save_copy = 0;  // that a background save writes from
  double diagnostics = 0;
  double samples = 0;  // of this step and the next

  double state() const { return weights + gradients + optimizer; }
  double total() const { return state() + activations + buffers + teacher; }
  double peak() const { return total() + uneven_load; }
  double reserved() const { return peak() + gaps; }
};

class TeacherMemory;

// Of a rank in one stage of the pipeline.
class MemoryModel {
 public:
  MemoryModel(const config::Run& run, const Resources& ranks, Purpose purpose, const Axes& axes,
              int stage);

  // If no layer brings a rank more than `load_limit` times the mean rank's rows.
  MemoryUse use(const Choices& choices, double load_limit) const;
  // The load if every token of the group chooses one rank's experts.
  double most_load(const ExpertLayout& layout) const;

 private:
  struct ExpertState;

  void count_in_slot(const Parameter& parameter);
  int64_t owners_of_expert(const ExpertLayout& layout) const;
  ExpertState expert_state(const Choices& choices, const TrainableCounts& learning,
                           bool after_moves) const;
  MemoryUse use_in_stage(const Choices& choices, const TrainableCounts& learning) const;
  void shard_weights(MemoryUse& use, const Choices& choices, const TrainableCounts& learning,
                     const ExpertState& at_start, const ExpertState& at_worst) const;
  double between_passes(const Choices& choices, bool with_moves) const;
  double tensors(const ExpertLayout& layout) const;
  double buffers(const Choices& choices) const;
  bool trains() const { return purpose_.trains(); }

  const config::Run& run_;
  const config::Model& model_;
  const Resources& ranks_;
  Purpose purpose_;
  Axes axes_;
  int stage_;
  ModelOutline outline_{model_, run_.lora(), axes_, stage_};
  std::vector<TrainableCounts> stages_ = trainable_in_stages(run_, outline_);
  double layers_ = 0;  // with experts
  // Of one expert in a layer that has every kind of tensor.
  double slot_ = 0;             // the weights that are trained
  double whole_slot_ = 0;       // those of them that the optimizer needs whole
  double base_slot_bytes_ = 0;  // LoRA's base
  int64_t tensors_in_slot_ = 0;
  std::unique_ptr<Optimizer> optimizer_ = make_optimizer(run_.optimizer());
  WholeMatrices whole_{outline_.parameters, *optimizer_,
                       static_cast<int>(ranks_.hosts.size()) / axes_.pipeline};
  double moved_ = 0;                  // the bytes of an expert's element with its optimizer state
  std::set<int64_t> expert_tensors_;  // the sizes that those have
  const Parameter* largest_of_experts_ = nullptr;
  // Outside the routed experts.
  double replicated_ = real(outline_.replicated_size());
  double capacity_ = real(bucket_capacity(outline_.parameters, axes_.pipeline));
  double sharded_ = 0;  // of replicated_
  double largest_sharded_unit_ = 0, largest_beside_experts_ = 0;
  double untrained_bytes_ = 0;
  double always_fp32_ = 0, always_fp32_in_slots_ = 0;  // of replicated_, and of slot_
  double largest_tensor_ = 0;
  int64_t tensors_ = 0;
  std::shared_ptr<const TeacherMemory> teacher_;
};

}  // namespace moiety
