#pragma once

#include <array>
#include <span>

#include "runtime/autograd/parameter.h"

namespace moiety {

// Keeps only some experts on the device, and the rest in pinned host memory.
//
// Every slot then has a home of its own, in one or the other. The tensors that ops see are two
// stages that the layers take in turn: while one layer computes, the copy stream fills the other
// stage for the next. So the ops, and their results, are the same wherever an expert lives.
class ExpertOffload {
 public:
  ExpertOffload(Device& device, double resident_share) : device_(device), share_(resident_share) {}

  bool offloads() const { return share_ < 1 && !layers_.empty(); }

  void add_layer(Parameter& up, Parameter& down) { layers_.push_back({&up, &down}); }
  // Before the store allocates the other parameters. Does nothing if all experts are resident.
  void allocate(DType precision, bool with_gradients);
  // Between steps: gives gradients to the experts that have begun to learn.
  void follow_freezing();

  // Later compute may read the layer's values and, if asked, add to its gradients.
  void use(int layer, bool with_gradients);
  // At the start of a pass.
  void prefetch_first();
  // After backward, and before homes are changed. Later compute finds the gradients at home.
  void finish();

  // Makes the slots with the most rows, [layers, slots], the resident ones.
  void keep_busiest(std::span<const double> slot_rows);
  bool is_resident(int layer, int64_t slot) const;

 private:
  struct Stage {
    int layer = -1;
    bool has_gradients = false;
    EventPtr ready;
  };

  int64_t slots() const { return layers_.front()[0]->slots(); }
  std::vector<bool> busiest(std::span<const double> slot_rows) const;
  void load(int layer, bool with_gradients);
  void unload(Stage& stage);
  void copy_slots(int layer, Tensor Parameter::* staged, Tensor SlotStorage::* home, bool homeward);

  Device& device_;
  double share_;
  std::vector<std::array<Parameter*, 2>> layers_;
  std::array<Stage, 2> stages_;
  bool going_backward_ = false;
};

}  // namespace moiety
