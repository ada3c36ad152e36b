#pragma once

#include <string>
#include <vector>

#include "runtime/base/attention_shape.h"
#include "runtime/ops/route.h"

namespace moiety {

// Is shown the inside of a forward pass that has no backward, no halves and no recomputation.
// `modalities` is int32 [rows], or undefined if all rows are text. A site is the name of a part of
// the model, such as "layers.3".
class Observer {
 public:
  // Each span's queries see all its keys, with weights softmax(scale · query · key).
  struct CrossAttention {
    Tensor queries;  // a row begins with its query heads
    Tensor keys;     // a row begins with its key heads
    Heads heads;
    float scale;
    std::vector<Span> spans;
  };

  virtual ~Observer() = default;

  virtual void activations(const std::string& site, const Tensor& values,
                           const Tensor& modalities) = 0;
  virtual void cross_attention(const std::string& site, const CrossAttention& attention) = 0;
  // A learned fp32 scalar or short vector that opens or mixes branches.
  virtual void gate(const Parameter& gate) = 0;

  // These two take a layer's number among the MoE layers.
  virtual void routing(int layer, const ops::Routing& routing, const Tensor& modalities) = 0;
  // Where the layer adds its diversity loss, which says how alike its experts are.
  virtual LossTerm similarity(int layer) = 0;
};

}  // namespace moiety
