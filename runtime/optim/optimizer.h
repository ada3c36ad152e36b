#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "runtime/autograd/parameter.h"

namespace moiety {

// What every optimizer's update takes.
struct UpdateStep {
  int64_t number = 1;  // of this update of the parameter, from 1
  double learning_rate = 0;
  double weight_decay = 0;
  double gradient_scale = 1;  // from clipping
};

// One shard of a parameter. The tensors are flat, of one size, and fp32 but for `copy`.
struct Update {
  const Parameter* parameter;
  UpdateStep step;
  Tensor weights, gradients;
  Tensor copy;                // the bf16 value of master weights, or undefined
  std::vector<Tensor> state;  // in the order of Optimizer::state_of
};

// The elements of each matrix in a parameter, or in one expert's: those that it fuses are apart.
inline std::vector<Range> matrices_of(const Parameter& parameter) {
  if (parameter.parts.empty()) return {{0, element_count(parameter.shape)}};
  const int64_t columns = element_count(parameter.shape) / parameter.shape[0];
  std::vector<Range> matrices;
  Range elements;
  for (const Part& part : parameter.parts) {
    elements = {elements.end, elements.end + part.rows * columns};
    matrices.push_back(elements);
  }
  return matrices;
}

struct MatrixShape {
  int64_t rows, columns;

  static MatrixShape of(const Parameter& parameter, Range matrix) {
    return {matrix.size() / parameter.shape.back(), parameter.shape.back()};
  }
  auto operator<=>(const MatrixShape&) const = default;
};

// An update rule. Sharding, offloading, moving experts, checkpoints and the memory plan know an
// optimizer only through this.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  // Each is an fp32 tensor of the parameter's shape, which starts at zero. A checkpoint has a file
  // for each name.
  virtual std::vector<std::string> state_of(const Parameter& parameter) const = 0;
  // If so, each of its updates covers one of `matrices_of`, or all of them.
  virtual bool needs_whole_matrices(const Parameter& /*parameter*/) const { return false; }
  // What such a matrix's update costs, and the scratch space for as many as `count` of one shape.
  virtual double flops(MatrixShape shape) const {
    return static_cast<double>(shape.rows * shape.columns);
  }
  virtual int64_t scratch_bytes(MatrixShape /*shape*/, int64_t /*count*/, DType /*precision*/,
                                const Tiling& /*tiling*/, int /*workers*/) const {
    return 0;
  }
  // Also writes the new weights to each copy, and clears the gradients. It gets as many updates at
  // once as can be, to batch as it likes.
  virtual void apply(const std::vector<Update>& updates) const = 0;
};

// The factor of torch.nn.utils.clip_grad_norm_. A limit of 0 means none.
inline double clipping_scale(double norm, double limit) {
  return limit == 0 ? 1 : std::fmin(1, limit / (norm + 1e-6));
}

}  // namespace moiety
