#pragma once

#include "model/nn/cost.h"
#include "model/nn/pass.h"
#include "model/nn/scope.h"
#include "parallel/schedule/residual_stream.h"

namespace moiety {

// A token mixer or a feed-forward network: the f of h + f(norm(h)). It is built from a spec, with
// or without a device, and is the one place that knows its parameters, its cache and its cost.
class Module {
 public:
  virtual ~Module() = default;

  // [rows, width] to [rows, width].
  virtual AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const = 0;
  // Without x, which its sublayer counts.
  virtual Cost cost(const Workload& work) const = 0;
};

}  // namespace moiety
