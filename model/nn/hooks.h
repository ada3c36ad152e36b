#pragma once

#include <functional>

#include "model/batch.h"
#include "runtime/ops/attention/attention.h"
#include "runtime/ops/route.h"

namespace moiety {

struct Pass;

// What a router has just decided.
struct Routed {
  int layer;  // among the MoE layers
  const ops::Routing& routing;
  const Parameter& weight;
  double capacity_factor;
};

// Forward hooks, by which losses, statistics and diagnostics see into a pass. They may record ops,
// and are called again if the tape is recomputing. A site is the name of a part of the model, such
// as "layers.3". `modalities` is int32 [rows], or undefined if all rows are text.
class ForwardHooks {
 public:
  // Each span's queries see all its keys, with weights softmax(scale · query · key).
  struct CrossAttention {
    Tensor queries;  // a row begins with its query heads
    Tensor keys;     // a row begins with its key heads
    Heads heads;
    float scale;
    const std::vector<Span>& spans;
  };

  virtual ~ForwardHooks() = default;

  // Asking for the values waits for any all-to-all that brings them.
  virtual void on_activations(const std::string& /*site*/,
                              const std::function<Tensor()>& /*values*/,
                              const Tensor& /*modalities*/) {}
  virtual void on_encoded(const std::string& /*site*/, const Tensor& /*features*/,
                          Modality /*modality*/) {}
  virtual void on_cross_attention(const std::string& /*site*/,
                                  const CrossAttention& /*attention*/) {}
  // Before any attention. `queries` is the weight that gives those.
  virtual void on_attention(const Tape& /*tape*/, const Parameter& /*queries*/,
                            const ops::Qkv& /*qkv*/, const std::vector<Span>& /*spans*/,
                            const ops::AttentionOptions& /*options*/) {}
  // Where sparse attention raises each head's largest score, if anywhere.
  virtual Tensor largest_logits(const Parameter& /*queries*/) { return {}; }
  // Where an indexer adds its loss. With a weight of 0 it does not.
  virtual LossTerm indexer_term() { return {.total = {}, .weight = 0}; }
  virtual void on_routing(Tape& /*tape*/, const Pass& /*pass*/, const Routed& /*routed*/) {}
  // See Dispatch::slot_rows.
  virtual void on_dispatch(const Tape& /*tape*/, int /*layer*/,
                           const std::vector<int64_t>& /*slot_rows*/) {}
  // Where an MoE layer adds how alike a token's experts' outputs are. With a weight of 0 it does
  // not.
  virtual LossTerm diversity_term(int /*layer*/) { return {.total = {}, .weight = 0}; }

  static ForwardHooks& none() {
    static ForwardHooks hooks;
    return hooks;
  }
};

}  // namespace moiety
