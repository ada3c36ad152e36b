#pragma once

#include <compare>
#include <optional>

#include "runtime/core/matrix.h"

namespace moiety {

// Causal bf16 attention over `batch` sequences of one length, whose rows follow each other.
struct AttentionShape {
  int64_t batch = 0;
  int64_t length = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;      // a query sees this many keys up to its own; 0 for all
  int64_t qkv_stride = 0;  // of q, k and v, and of their gradients
  int64_t out_stride = 0;  // of out, and of its gradient

  auto operator<=>(const AttentionShape&) const = default;
};

// Each points to the first head in the first row.
struct AttentionData {
  void *q, *k, *v, *out;
  float* log_sums;  // [batch, query heads, length], from forward for backward
  void *dout = nullptr, *dq = nullptr, *dk = nullptr, *dv = nullptr;
};

// A library's attention, on the compute stream. Each new shape may take it a second to prepare.
class FusedAttention {
 public:
  enum class Pass : uint8_t { kForward, kBackward };

  virtual ~FusedAttention() = default;

  // The most that batch · query heads · length² may be, which bounds the workspace.
  virtual int64_t most_scores() const = 0;
  // Nothing if the library has no kernel for it.
  virtual std::optional<int64_t> workspace_bytes(const AttentionShape& shape, Pass pass) = 0;
  virtual void run(const AttentionShape& shape, Pass pass, const AttentionData& data,
                   void* workspace) = 0;
};

}  // namespace moiety
