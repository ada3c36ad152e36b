#pragma once

#include <string>
#include <vector>

#include "runtime/ops/activation.h"
#include "runtime/ops/grouping.h"

namespace moiety::ops {

// The experts that this rank holds, one in each slot: down(activation(gate x) · up x).
// Each of the two matrices may be quantized, and may have one adapter.
struct ExpertWeights {
  const Parameter* up;    // [slots, 2 · inner width, width]
  const Parameter* down;  // [slots, width, inner width]
  const Parameter* up_bias = nullptr;
  const Parameter* down_bias = nullptr;
  Activation activation = {};
  bool gated = true;        // if not, `up` has half the rows: down(activation(up x))
  bool recomputed = false;  // whether backward repeats the up-projection, which then is not kept
};

// Which rows go to which slot.
struct ExpertRows {
  Grouping by_slot;
  std::vector<int32_t> starts;  // by_slot.starts, on the host; empty if it has not seen them

  // How many rows to make room for.
  int64_t count() const { return starts.empty() ? by_slot.order.size() : starts.back(); }
};

// On a GPU, the gradient of an expert's vector is summed in so many parts of its rows, each fp32.
inline int64_t parts_of_slot(int64_t slots) { return divide_up(256, slots); }

// Why a back end that has a grouped GEMM does not use it for such experts. Empty if it does.
std::string grouped_gemm_obstacle(DType precision, int64_t width, int64_t inner_width);
// The same for the adapters of one of their matrices.
std::string grouped_gemm_obstacle(const Parameter& weight);

// The host waits for the sizes only if the back end needs them to multiply by these weights.
ExpertRows rows_for_experts(const Grouping& by_slot, const ExpertWeights& weights);

// For each row of x, the sum of its experts' outputs times their gates (fp32, shaped like
// by_slot.position). The experts' outputs are not kept for backward.
Var mix_experts(Tape& tape, const Var& x, const Var& gates, const ExpertRows& rows,
                const ExpertWeights& weights);

// Each expert's output for each of its rows, in the order of by_slot. Any further rows are
// undefined.
Var expert_outputs(Tape& tape, const Var& x, const ExpertRows& rows, const ExpertWeights& weights);

}  // namespace moiety::ops
