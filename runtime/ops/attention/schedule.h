// The sizes in which a library takes attention. It compiles each new shape, so sequences are padded
// to a few standard lengths and batched in powers of two. Its workspace may grow with the square of
// the length, so a batch is cut into calls. Both the op and its memory's bound follow from this.
#pragma once

#include <optional>
#include <string>

#include "runtime/core/fused_attention.h"
#include "runtime/ops/attention/problem.h"

namespace moiety::ops::fused {

inline constexpr int64_t kLengthUnit = 128;
inline constexpr int64_t kAlignedLengths = 4;  // int32 values in 16 bytes

// The first of 128, 256, 384, 512, 768, 1024, 1536 and so on that holds `length`.
int64_t standard_length(int64_t length);

// A shape with no batch or lengths yet, and with no strides but the output's.
AttentionShape shape_for(const Heads& heads, const AttentionOptions& options);

// `shape` for the next batch of some `sequences` with these standard lengths.
AttentionShape batch_shape(AttentionShape shape, int64_t sequences, int64_t queries, int64_t keys);

// A batch as calls of one size. It is divided by sequence, then by key head, then by the query
// heads of a group, and last into blocks of queries. In that order, each call's lse is one
// contiguous part of the batch's.
class Cut {
 public:
  // The coarsest cut that keeps within the limits, or else the finest.
  Cut(const AttentionShape& whole, AttentionPass pass, const AttentionLimits& limits);

  // The next finer cut, unless a call is already one head of kLengthUnit queries.
  std::optional<Cut> finer() const;

  const AttentionShape& whole() const { return whole_; }
  AttentionPass pass() const { return pass_; }
  int64_t blocks() const { return whole_.queries / queries_; }
  Range queries_of(int64_t block) const { return {block * queries_, (block + 1) * queries_}; }
  // The keys that a block sees, and those that its call gets, which start at a whole unit.
  Range keys_seen_by(int64_t block) const;
  Range keys_of(int64_t block) const;
  AttentionShape shape_of(int64_t block) const;
  AttentionShape largest_shape() const { return shape_of(blocks() - 1); }

  // Whether several calls have a share in one key's gradient, which the op must then add up.
  bool splits_keys() const {
    return pass_ == AttentionPass::kBackward && (group_ < whole_.group() || blocks() > 1);
  }
  // The memory that the op takes for those sums.
  int64_t summing_bytes() const;
  // `summing_bytes` and the library's workspace.
  int64_t planned_bytes(bool repeatable) const {
    return summing_bytes() + attention_workspace_bytes(largest_shape(), pass_, repeatable);
  }

 private:
  AttentionShape whole_;
  AttentionPass pass_;
  // What one call takes.
  int64_t sequences_ = whole_.batch;
  int64_t key_heads_ = whole_.key_heads;
  int64_t group_ = whole_.group();
  int64_t queries_ = whole_.queries;
};

// The queries or the keys of a batch's sequences, as rows of the op's input.
struct Side {
  std::vector<Range> members;
  int64_t length = 0;    // the standard one
  bool in_place = true;  // whether they lie as the library takes them, or must be copied out
  int64_t real_rows = 0;

  int64_t padded_rows() const { return std::ssize(members) * length; }
};

// One pass over a batch, which the library has prepared.
struct Calls {
  Cut cut;
  int64_t workspace_bytes = 0;
};

struct Batch {
  Side queries, keys;
  std::optional<Calls> forward = {}, backward = {};
};

struct Schedule {
  std::string objection = {};  // why the library cannot take all of it; empty if it can
  std::vector<Batch> batches = {};
  bool shares_keys = false;  // whether some key is in several spans
};

// `shape` has all but the batch and its lengths. No pass takes more memory than Cut::planned_bytes:
// if the library asks for more, it gets smaller calls.
Schedule schedule_for(FusedAttention& library, const AttentionShape& shape,
                      const std::vector<Span>& spans, bool with_backward);

// Runs the calls of one batch. `x` and its gradients `dx`, which only backward uses, start at the
// batch's first rows. `lse` is fp32 [batch, query heads, queries].
void call_library(const Calls& calls, const Side& keys, const AttentionOperands& x,
                  const AttentionOperands& dx, const Tensor& lse);

}  // namespace moiety::ops::fused
