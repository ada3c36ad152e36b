// The sizes in which a library takes attention. It compiles each new shape, so sequences are padded
// to a few standard lengths and batched in powers of two. Its workspace may grow with the square of
// the length, so a batch is cut into calls. Both the op and its memory's bound follow from this.
#pragma once

#include <optional>

#include "runtime/base/attention_shape.h"
#include "runtime/core/fused_attention.h"

namespace moiety::ops::fused {

inline constexpr int64_t kLengthUnit = 128;

// The first of 128, 256, 384, 512, 768, 1024, 1536 and so on that holds `length`.
int64_t standard_length(int64_t length);

// The next batch of some `sequences` with these standard lengths, with its rows packed tight.
AttentionShape batch_shape(const Heads& heads, int64_t sequences, int64_t queries, int64_t keys,
                           bool causal, int64_t window);

// A batch as calls of one size. It is divided by sequence, then by key head, then by the query
// heads of a group, and last into blocks of queries. In that order, each call's log-sums lie
// together in the batch's.
class Cut {
 public:
  // The coarsest that keeps within the limits, or else the finest.
  Cut(const AttentionShape& whole, AttentionPass pass, const AttentionLimits& limits);

  // Nothing if this is one head of kLengthUnit queries.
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
  bool splits_keys() const;
  // The memory that the op takes to do so.
  int64_t summing_bytes() const;
  // That, and the library's workspace.
  int64_t planned_bytes(bool repeatable) const;

 private:
  AttentionShape whole_;
  AttentionPass pass_;
  // In one call.
  int64_t sequences_ = whole_.batch;
  int64_t key_heads_ = whole_.key_heads;
  int64_t group_ = whole_.group();
  int64_t queries_ = whole_.queries;
};

}  // namespace moiety::ops::fused
