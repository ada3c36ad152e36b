#pragma once

#include <optional>

#include "parallel/experts/offload.h"
#include "parallel/experts/token_route.h"
#include "parallel/options.h"

namespace moiety {

// Marks the parameters that a rank of this stage holds, and those outside the experts that it
// shards.
void assign_to_stage(ParameterStore& store, const Axes& axes, int stage);

// Expert parallelism as one rank sees it: where each MoE layer's experts are, and how to reach
// them.
class ExpertGroup {
 public:
  // Places the store's parameters, which have no memory yet. All ranks construct it together.
  ExpertGroup(Communicator& communicator, ParameterStore& store, ExpertLayout layout,
              const ExecutionOptions& options = {});

  Communicator& communicator() const { return communicator_; }
  ParameterStore& store() const { return store_; }
  const ExpertLayout& layout() const { return layout_; }
  const ExecutionOptions& options() const { return options_; }
  // Null if all experts are resident.
  ExpertOffload* offload() const { return offload_.get(); }
  bool alone() const { return layout_.ep_group_of(rank()).size() == 1; }
  int rank() const { return communicator_.world().rank(); }
  int stage() const { return layout_.stage_of(rank()); }
  // Whether every pass has exchanges beside it, and not only a step's first and last.
  bool always_communicates() const;

  // Those of all stages.
  int layers() const { return static_cast<int>(parameters_.size()); }
  const ExpertParameters& parameters(int layer) const { return parameters_[layer]; }
  int stage_of_layer(int layer) const {
    return layout_.axes().stage_of_unit(parameters_[layer].front()->unit);
  }
  const std::vector<ExpertPlacement>& placements() const { return placements_; }
  // Only the tables: ShardedOptimizer::move_experts moves the weights too.
  void set_placement(int layer, ExpertPlacement placement);

  // For each int32 choice of one of these experts, the replica that will serve it.
  Tensor destinations(const Parameter& experts, const Tensor& choices) const;

  // Rows that stand for several choices cross the network once for each host.
  const TokenRoute& route(bool summed) const { return summed && relayed_ ? *relayed_ : direct_; }

  // For Dispatch; see EarlyMemory.
  std::vector<int64_t>& recent_bytes(int layer) const { return recent_bytes_[layer]; }

 private:
  Communicator& communicator_;
  ParameterStore& store_;
  ExpertLayout layout_;
  ExecutionOptions options_;
  TokenRoute direct_;
  std::optional<TokenRoute> relayed_;
  // For each layer.
  std::vector<ExpertParameters> parameters_;
  std::vector<ExpertPlacement> placements_;
  std::vector<Tensor> destination_tables_;  // int32 [experts, kShareParts]
  mutable std::vector<std::vector<int64_t>> recent_bytes_;
  std::unique_ptr<ExpertOffload> offload_;
};

}  // namespace moiety
