#pragma once

#include <array>
#include <unordered_map>

#include "launcher/memory/memory_use.h"
#include "model/decoder/decoder.h"

namespace moiety {

// What is fed to one sequence in generation. An item's rows are places in these tokens.
struct Prompt {
  std::vector<int32_t> tokens;
  std::vector<MediaItem> media = {};
};

// A rank's part of the model, whose weights are still to be filled, and the passes that it runs.
// All ranks run the same ones, with an empty batch if need be. Those of a replica give the same
// batch.
struct LocalModel {
  LocalModel(const config::Run& run, Communicator& link, DType precision, const Choices& choices);

  const World& world() const { return communicator.world(); }
  const Axes& axes() const { return group.layout().axes(); }
  Replica replica() const { return group.layout().replica_of(group.rank()); }
  bool has_head() const { return group.stage() == axes().pipeline - 1; }
  // The ranks of this stage. All ranks make the first call together.
  const World& stage_world() const;
  // Those of so many sequences whose final states this rank gets: none unless it has the head.
  Range own_sequences(int64_t count) const;
  Batch own_sequences(const Batch& batch) const {
    return batch.part(own_sequences(std::ssize(batch.lengths)));
  }

  // One that neither trains nor has a cache.
  Pass pass_over(Batch batch, ForwardHooks& hooks = ForwardHooks::none()) const;
  // A micro-batch as it trains: in halves, if the options say so.
  std::vector<Batch> parts_of(const Batch& batch) const;
  // Room for what passes between two chunks of a pipeline.
  std::vector<Tensor> new_boundary(const std::vector<Batch>& parts) const;

  // One chunk, from boundary to boundary. It has dropout, and multi-token prediction if that is
  // read. The hooks must outlive backward.
  std::vector<Var> forward_in_training(Tape& tape, const Batch& batch, int chunk,
                                       const std::vector<Var>& inputs, ForwardHooks& hooks,
                                       const Decoder::ReadStates& read,
                                       const Decoder::ReadAhead& read_ahead) const;
  // The final states of the pass's own rows, [rows, width]. Undefined without the head.
  Var states_of_rows(Tape& tape, const Pass& pass) const;
  // From those, the states of `own_sequences`.
  Var states_of_sequences(Tape& tape, const Pass& pass, const Var& of_rows) const;
  Tensor states(const Batch& batch, ForwardHooks& hooks = ForwardHooks::none()) const;
  // Feeds new tokens to each sequence of the cache; some may get none. Returns the fp32 logits
  // after the last token of each that got any.
  Tensor next_logits(const std::vector<Prompt>& fed, KvCache& cache) const;

  Communicator& communicator;
  int64_t micro_batch;
  uint64_t seed;
  ParameterStore store;
  Decoder decoder;
  ExpertGroup group;
  std::optional<ContextGroup> context_group;
  std::unique_ptr<FeatureCache> features;  // null if it has no budget
  // What losses compare the model with. For DPO that is the starting weights' log-probabilities of
  // each pair's two answers, by Batch::sequence_hashes.
  std::unordered_map<uint64_t, std::array<double, 2>> reference;
  std::unique_ptr<const LocalModel> teacher;

 private:
  std::vector<Var> run_chunk(Tape& tape, std::vector<Pass> passes, int chunk,
                             const std::vector<Var>& inputs, const Decoder::ReadStates& read,
                             const Decoder::ReadAhead& read_ahead) const;

  mutable std::optional<World> stage_world_;
};

}  // namespace moiety
