// Products in FP8, for a linear map's output and its input's gradient. The weight's gradient stays
// in bf16: its scales would span rows, and so depend on which tokens share a micro-batch.
#pragma once

#include <deque>

#include "runtime/autograd/parameter.h"
#include "runtime/kernels/expert_block.h"

namespace moiety::ops {

// Other than a router's or an adapter's.
bool is_block_matrix(const Parameter& weight);
// Such a matrix does, unless it is quantized or kFp8Block does not divide its sizes.
bool suits_fp8(const Parameter& weight);

// For so many values.
int64_t fp8_bytes(int64_t values, bool of_weights);

// Holds what an op has rounded.
class Fp8Room {
 public:
  explicit Fp8Room(Device& device) : device_(device) {}

  Fp8Rows empty(int64_t values, bool of_weights = false);
  Fp8Rows weights(const Parameter& weight, bool transposed = false);
  // Absent unless the weight is in FP8. Rows that the block skips are left out.
  Fp8Operands operands(const Tensor& from, const Parameter& weight, bool transposed = false,
                       const kernels::ExpertBlock& block = {});

 private:
  Device& device_;
  std::vector<Tensor> held_;
};

void round_rows(Executor& executor, const kernels::ExpertBlock& block, int64_t rows, Matrix from,
                Fp8Rows to);

// A weight, rounded at its first use in a step. It is absent for one that is sharded or offloaded,
// which each op rounds for itself.
struct Fp8Copy {
  Fp8Rows plain, transposed;
  bool is_current = false;
};

// The copies of all weights that suit FP8.
class Fp8Weights {
 public:
  explicit Fp8Weights(ParameterStore& store);

  // Ops multiply in FP8 while this lives. No weight may change meanwhile.
  class InUse {
   public:
    explicit InUse(Fp8Weights& weights);
    ~InUse();
    InUse(const InUse&) = delete;
    InUse& operator=(const InUse&) = delete;

   private:
    Fp8Weights& weights_;
  };

 private:
  Fp8Room room_;
  std::deque<std::pair<Parameter*, Fp8Copy>> copies_;
};

}  // namespace moiety::ops
