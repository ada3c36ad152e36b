#pragma once

#include <optional>

#include "parallel/experts/all_to_all_stage.h"
#include "parallel/experts/offload.h"
#include "parallel/options.h"

namespace moiety {

// Expert parallelism as one rank sees it: where each MoE layer's experts are, and how to reach
// them.
class ExpertGroup {
 public:
  // Places the store's expert parameters, which have no memory yet.
  ExpertGroup(Communicator& communicator, ParameterStore& store, ExpertLayout layout,
              const ExecutionOptions& options = {});

  Communicator& communicator() const { return communicator_; }
  ParameterStore& store() const { return store_; }
  const ExpertLayout& layout() const { return layout_; }
  const ExecutionOptions& options() const { return options_; }
  // Null if all experts are resident.
  ExpertOffload* offload() const { return offload_.get(); }
  bool alone() const { return layout_.ep_group_of(rank()).size() == 1; }

  int layers() const { return static_cast<int>(parameters_.size()); }
  const ExpertParameters& parameters(int layer) const { return parameters_[layer]; }
  const std::vector<ExpertPlacement>& placements() const { return placements_; }
  // Only the tables: ShardedOptimizer::move_experts moves the weights too.
  void set_placement(int layer, ExpertPlacement placement);

  // For each int32 choice of one of these experts, the replica that will serve it.
  Tensor destinations(const Parameter& experts, const Tensor& choices) const;

  // Rows that stand for several choices cross the network once for each host.
  const AllToAllStage& first_stage(bool summed) const {
    return summed && between_hosts_ ? *between_hosts_ : direct_;
  }
  const AllToAllStage& second_stage() const { return *within_host_; }

 private:
  int rank() const { return communicator_.world().rank(); }

  Communicator& communicator_;
  ParameterStore& store_;
  ExpertLayout layout_;
  ExecutionOptions options_;
  AllToAllStage direct_;
  std::optional<AllToAllStage> between_hosts_, within_host_;
  // For each layer.
  std::vector<ExpertParameters> parameters_;
  std::vector<ExpertPlacement> placements_;
  std::vector<Tensor> destination_tables_;  // int32 [experts, kShareParts]
  std::unique_ptr<ExpertOffload> offload_;
};

}  // namespace moiety
