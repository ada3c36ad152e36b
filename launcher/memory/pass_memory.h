// The memory that depends on the batch: what the passes over it take, and its samples.
#pragma once

#include "launcher/memory/memory_use.h"

namespace moiety {

// A micro-batch of the run's training, with an even load.
Workload training_workload(const config::Run& run, const ModelOutline& outline,
                           const Resources& ranks, const Choices& choices, ItemCounts items);

// In bytes, on the fullest rank of a stage.
class PassMemory {
 public:
  PassMemory(const config::Run& run, const Resources& ranks, Purpose purpose,
             const ModelOutline& outline, int stage)
      : run_(run),
        model_(run.model()),
        ranks_(ranks),
        purpose_(purpose),
        outline_(outline),
        stage_(stage) {}

  // On the device, if a layer brings the rank `load` times the mean rank's rows.
  double peak(const Choices& choices, double load, bool worst_routing) const;
  // The load if every token of the group chooses one rank's experts.
  double most_load(const ExpertLayout& layout) const;
  // On the host.
  double samples(const Choices& choices) const;

 private:
  double fullest_pass(const Choices& choices, double load, bool worst_routing) const;
  double boundary(const Workload& work) const;
  double alone(const Axes& axes, const Workload& work) const;
  double in_pipeline(const Choices& choices, const Workload& work) const;
  double for_lora(const Choices& choices, double load) const;
  double generation(Workload pass) const;

  const config::Run& run_;
  const config::Model& model_;
  const Resources& ranks_;
  Purpose purpose_;
  const ModelOutline& outline_;
  int stage_;
};

}  // namespace moiety
