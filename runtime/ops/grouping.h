// Sorting rows into groups, and moving them there and back.
#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// Each source row has `top_k` entries, and each entry a key. Entry e belongs to row e / top_k.
struct Grouping {
  Tensor order;     // the entries by key, stably; those without a key come last
  Tensor position;  // [source rows, top_k]: each entry's place in `order`, or kNone
  Tensor starts;    // groups + 1 places in `order`

  int32_t top_k() const { return static_cast<int32_t>(position.width()); }
};

// `keys` is int32 [rows, top_k], each in [0, groups) or kNone.
Grouping group_by(const Tensor& keys, int64_t groups);

// group_by for another stream, whose memory must be taken before its work is queued.
class Sorter {
 public:
  using Allocate = std::function<Tensor(DType, Shape)>;

  Sorter(const Tensor& keys, int64_t groups, const Allocate& allocate);
  // Only the order, and the keys in that order.
  void sort(Stream& stream) const;
  void group(Stream& stream) const;

  Grouping grouping;
  Tensor sorted_keys;

 private:
  KeySort job_;
  Tensor workspace_;
};

// The kernels of `permute` and `unpermute`, on any stream.
void permute_into(Stream& stream, const Tensor& out, const Tensor& x, const Grouping& grouping);
void unpermute_into(Stream& stream, const Tensor& out, const Tensor& rows,
                    const Grouping& grouping);

// The source row of each of the first `count` entries: those with a key. Its gradient is
// unpermute, and the other way round.
Var permute(Tape& tape, const Var& x, const Grouping& grouping, int64_t count);

// For each source row, the sum of its entries' rows.
Var unpermute(Tape& tape, const Var& rows, const Grouping& grouping);
Tensor unpermute(const Tensor& rows, const Grouping& grouping);

// The rows of `table` that the int32 `indices` name.
Tensor take_rows(const Tensor& table, const Tensor& indices);
// Its gradient: adds each row to the row of the fp32 `sums` that its key names, in a fixed order.
void add_rows_by_key(const Tensor& sums, const Tensor& rows, const Tensor& keys,
                     int32_t skipped = -1);
// Row `padding`, if there is one, gets no gradient from this.
Var embed(Tape& tape, const Tensor& ids, const Parameter& table, int32_t padding = -1);

}  // namespace moiety::ops
