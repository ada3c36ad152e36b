#pragma once

#include "runtime/core/fused_attention.h"
#include "runtime/cpu/stream.h"

namespace moiety::test {

// Stands in for cuDNN on the simulated GPU. It reads what cuDNN is given, in plain loops, and is
// as strict: only aligned rows, heads of up to 128, and a bound that small cases reach.
class SimulatedAttention final : public FusedAttention {
 public:
  explicit SimulatedAttention(cpu::CpuStream& stream) : stream_(stream) {}

  int64_t most_scores() const override { return 8 * 128 * 128; }
  std::optional<int64_t> workspace_bytes(const AttentionShape& shape, Pass pass) override;
  void run(const AttentionShape& shape, Pass pass, const AttentionData& data,
           void* workspace) override;

 private:
  cpu::CpuStream& stream_;
};

}  // namespace moiety::test
