#pragma once

#include <deque>
#include <optional>

#include "parallel/experts/all_to_all_stage.h"
#include "parallel/experts/offload.h"
#include "runtime/ops/experts.h"

namespace moiety {

// How a pass trades time for memory and hides its communication. No choice changes the step, and
// all ranks make the same.
struct ExecutionOptions {
  enum class Recompute : uint8_t { kNothing, kExperts, kBlocks };

  bool halves = false;  // whether the two halves of a micro-batch take turns
  int chunks = 1;       // in which a half's tokens travel
  Recompute recompute = Recompute::kNothing;
  // If any rank would compute or relay more expert rows than this for one half, they go in pieces.
  int64_t most_rows = INT32_MAX / 2;
  double resident_share = 1;  // of a rank's slots
};

// The experts of all MoE layers as one rank sees them: where they are, and how to reach them.
class ExpertGroup {
 public:
  ExpertGroup(Communicator& communicator, ExpertLayout layout, const ExecutionOptions& options);

  // Gives the two parameters this rank's slots, and returns the layer's number.
  int add_layer(Parameter& up, Parameter& down);

  Communicator& communicator() const { return communicator_; }
  const ExpertLayout& layout() const { return layout_; }
  const ExecutionOptions& options() const { return options_; }
  ExpertOffload& offload() { return offload_; }
  bool alone() const { return layout_.ep_group_of(rank()).size() == 1; }

  int layers() const { return static_cast<int>(layers_.size()); }
  ops::ExpertWeights weights(int layer) const;
  const ExpertPlacement& placement(int layer) const { return layers_[layer].placement; }
  // Only the tables: ShardedOptimizer::move_experts moves the weights too.
  void set_placement(int layer, ExpertPlacement placement);

  // For each int32 choice of an expert, the replica that will serve it.
  Tensor destinations(int layer, const Tensor& choices) const;
  // Rows that stand for several choices cross the network once for each host.
  const AllToAllStage& first_stage(bool summed) const {
    return summed && relay_ ? *relay_ : direct_;
  }
  const AllToAllStage& second_stage() const { return *fan_out_; }

  // The rows that each of this rank's slots computed since the last `take_slot_rows`.
  void add_slot_rows(int layer, const std::vector<int64_t>& rows);
  std::vector<double> take_slot_rows(int layer);

 private:
  struct Layer {
    Parameter& up;
    Parameter& down;
    ExpertPlacement placement = {};
    Tensor destination_table = {};
    std::vector<double> slot_rows = {};
  };

  int rank() const { return communicator_.world().rank(); }

  Communicator& communicator_;
  ExpertLayout layout_;
  ExecutionOptions options_;
  AllToAllStage direct_;
  std::optional<AllToAllStage> relay_, fan_out_;
  ExpertOffload offload_;
  std::deque<Layer> layers_;
};

}  // namespace moiety
