// Context parallelism, as in DeepSpeed-Ulysses. The ranks of a group have the same batch, and each
// takes a part of its rows. For attention they trade those for all rows of some of the heads, so
// windows, sinks and packed documents keep their kernels.
#pragma once

#include "parallel/comm/all_to_all.h"
#include "runtime/ops/attention/attention.h"
#include "runtime/ops/sequences.h"

namespace moiety {

// The heads that one rank attends with. With more ranks than key heads, several share one and
// divide its query heads. A rank may get none.
struct HeadShare {
  HeadShare(const Heads& all, int64_t index, int64_t ranks);

  Range queries, keys;
  Heads heads;
};

// Some heads of a mixer's input: one for each key head, or else for each query head.
struct SharedHeads {
  ops::HeadView view;
  bool by_keys;
};

// All ranks of the group make each call together, but for those that only give sizes.
class ContextGroup {
 public:
  // Attention on the given heads: [all rows, their output width].
  using Attend = std::function<Var(const ops::Qkv&, const ops::AttentionOptions&)>;

  // The same for any mixer, with its inputs in the order in which they were given.
  using Mix = std::function<Var(const std::vector<ops::HeadView>&, const HeadShare&)>;

  ContextGroup(Communicator& communicator, const Mesh& mesh);

  int size() const { return static_cast<int>(ranks_.size()); }
  // This rank's part of so many rows or sequences.
  Range part_of(int64_t count) const { return Range{0, count}.part(index_, size()); }
  ops::Sequences sequences(const std::vector<int64_t>& lengths) const;

  // The views have this rank's part of the `rows`, and so has the result.
  Var attention(Tape& tape, const ops::Qkv& qkv, int64_t rows, ops::AttentionOptions options,
                const Attend& attend) const;
  Var with_heads(Tape& tape, const Heads& all, const std::vector<SharedHeads>& inputs, int64_t rows,
                 const Mix& mix) const;
  // All ranks' parts of the rows. Its gradient is the sum of theirs.
  Var all_rows(Tape& tape, const Var& x, int64_t rows) const;
  // Trades this rank's part of the rows for the rows of its part of the sequences.
  Var whole_sequences(Tape& tape, const Var& x, const std::vector<int64_t>& lengths) const;

 private:
  Channel channel() const { return {Lane::kHost, &ranks_}; }
  // From flat messages of these widths for each of this rank's rows, to all rows of its own width.
  std::vector<Split> to_heads(const std::vector<int64_t>& widths, int64_t rows) const;

  Communicator& communicator_;
  ProcessGroup ranks_;
  int index_;
};

}  // namespace moiety
