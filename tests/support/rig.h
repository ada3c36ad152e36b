#pragma once

#include "launcher/memory/memory_plan.h"
#include "launcher/step/trainer.h"
#include "tests/support/devices.h"
#include "tests/support/reference_model.h"

namespace moiety::test {

// A small model with odd sizes, resolved after applying "key=value" overrides.
config::Run small_run(const std::vector<std::string>& overrides = {});

// Samples of random tokens, each one longer than its length.
using Samples = std::vector<std::vector<int32_t>>;
Samples random_samples(const config::Run& run, const std::vector<int64_t>& lengths, uint64_t seed);
Batch batch_of(const Samples& samples);

// Whole tensors by key, on every rank.
reference::Weights gather(const ShardedOptimizer& optimizer, const std::string& part);

// A model in training, on one rank or several.
class Rig {
 public:
  // One rank, on a given device.
  Rig(config::Run settings, Device& device);
  // On the CPU, with streams that pause at random.
  explicit Rig(config::Run settings, MPI_Comm ranks = MPI_COMM_SELF);

  // Each rank takes its share of the samples.
  StepReport gradients(const Samples& samples);
  StepReport step(const Samples& samples, int64_t number = 1);

  reference::Weights gather(const std::string& part) const {
    return test::gather(trainer.optimizer(), part);
  }
  // Sets every copy of the tensor, on ranks that have any.
  void set(const std::string& key, const reference::Row& values) const;

  config::Run run;
  World world;

 private:
  std::unique_ptr<cpu::CpuDevice> own_device_;
  std::unique_ptr<Communicator> communicator_;

 public:
  LocalModel model;
  Trainer trainer;
};

// Settings for small_run, with the mechanisms of DeepSeek-V3 and of gpt-oss.
inline const std::vector<std::string> kLikeDeepSeek{
    "model.attention.heads=3",
    "model.attention.kv_heads=3",
    "model.attention.head_size=10",
    "model.attention.rope_size=4",
    "model.attention.latent.kv_rank=7",
    "model.attention.latent.query_rank=9",
    "model.attention.latent.value_size=5",
    "model.attention.rope_scaling.kind=YARN",
    "model.attention.rope_scaling.factor=4",
    "model.attention.rope_scaling.original_length=16",
    "model.router.gate_scale=2.5",
    "model.mtp.layers=2"};
// And of the hybrid families, of DeepSeek-V3.2 and of LongCat-Flash.
inline const std::vector<std::string> kLikeQwen35{
    "model.recurrence.layers=0", "model.recurrence.heads=4", "model.recurrence.key_heads=2",
    "model.attention.output_gate=true", "model.norm.zero_centered=true"};
inline const std::vector<std::string> kLikeNemotron{
    "model.recurrence.layers=0",   "model.recurrence.kind=MAMBA2", "model.only_mixer_layers=0",
    "model.attention.rope=false",  "model.experts.gated=false",    "model.experts.activation=RELU2",
    "model.experts.latent_width=7"};
inline const std::vector<std::string> kLikeGlm5 = [] {
  std::vector<std::string> settings = kLikeDeepSeek;
  settings.insert(
      settings.end(),
      {"model.attention.indexer.top_k=4", "model.attention.indexer.heads=3",
       "model.attention.indexer.head_size=6", "model.attention.indexer.shared_layers=1"});
  return settings;
}();
inline const std::vector<std::string> kLikeLongCat{
    "model.experts.identity=3", "model.router.budget=0.8", "model.router.renormalize=false"};
inline const std::vector<std::string> kLikeGptOss{
    "model.attention.sinks=true",    "model.attention.window=4",
    "model.attention.full_layers=1", "model.router.logit_bias=true",
    "model.experts.bias=true",       "model.experts.activation=CLAMPED_SWIGLU",
    "model.swiglu_limit=0.5"};

}  // namespace moiety::test
