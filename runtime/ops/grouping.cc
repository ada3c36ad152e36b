#include "runtime/ops/grouping.h"

#include "runtime/kernels/gather.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {
namespace {

Sorter sorter_of(const Tensor& keys, int64_t groups) {
  return {keys, groups,
          [&](DType dtype, Shape shape) { return Tensor(keys.device(), dtype, std::move(shape)); }};
}

Tensor gather(const Tensor& x, const Grouping& grouping, int64_t count) {
  Tensor out = x.like({count, x.width()});
  permute_into(x.device().compute(), out, x, grouping);
  return out;
}

}  // namespace

Sorter::Sorter(const Tensor& keys, int64_t groups, const Allocate& allocate)
    : grouping{allocate(DType::kI32, {keys.size()}), allocate(DType::kI32, keys.shape()),
               allocate(DType::kI32, {groups + 1})},
      sorted_keys(allocate(DType::kI32, {keys.size()})),
      job_{keys.data<int32_t>(), sorted_keys.data<int32_t>(), grouping.order.data<int32_t>(),
           keys.size(), static_cast<int32_t>(groups)} {
  require(keys.size() + groups < INT32_MAX, "group_by: too many entries for 32-bit indices");
  const int64_t bytes = keys.device().compute().sort_workspace_bytes(job_);
  workspace_ = allocate(DType::kI32, {divide_up(bytes, size_of(DType::kI32))});
  job_.workspace = workspace_.raw();
}

void Sorter::sort(Stream& stream) const {
  const Interval named = stream.launching("sort");
  stream.sort(job_);
}

void Sorter::group(Stream& stream) const {
  sort(stream);
  stream.launch(
      {job_.count + job_.groups + 1},
      kernels::IndexGroups{job_.sorted_keys, job_.order, grouping.position.data<int32_t>(),
                           grouping.starts.data<int32_t>(), job_.count});
}

Grouping group_by(const Tensor& keys, int64_t groups) {
  const Sorter sorter = sorter_of(keys, groups);
  sorter.group(keys.device().compute());
  return sorter.grouping;
}

void permute_into(Stream& stream, const Tensor& out, const Tensor& x, const Grouping& grouping) {
  stream.launch(out.grid(),
                kernels::GatherRows{x.matrix(), out.matrix(), grouping.order.data<int32_t>(),
                                    grouping.top_k(), x.width()});
}

void unpermute_into(Stream& stream, const Tensor& out, const Tensor& rows,
                    const Grouping& grouping) {
  stream.launch(out.grid(),
                kernels::SumGathered{rows.matrix(), out.matrix(), grouping.position.data<int32_t>(),
                                     grouping.top_k(), rows.width()});
}

Var permute(Tape& tape, const Var& x, const Grouping& grouping, int64_t count) {
  require(x.value.rows() == grouping.position.rows(), "gather_rows: the rows differ");
  Var out(gather(x.value, grouping, count));
  tape.record({x}, {out}, [grouping, dx = x.grad, dout = out.grad] {
    dx->add(unpermute(dout->take(), grouping));
  });
  return out;
}

Tensor unpermute(const Tensor& rows, const Grouping& grouping) {
  Tensor out = rows.like({grouping.position.rows(), rows.width()});
  unpermute_into(rows.device().compute(), out, rows, grouping);
  return out;
}

Var unpermute(Tape& tape, const Var& rows, const Grouping& grouping) {
  Var out(unpermute(rows.value, grouping));
  tape.record({rows}, {out},
              [grouping, count = rows.value.rows(), drows = rows.grad, dout = out.grad] {
                drows->add(gather(dout->take(), grouping, count));
              });
  return out;
}

Tensor take_rows(const Tensor& table, const Tensor& indices) {
  return gather(table, {indices, indices.reshaped({indices.size(), 1}), {}}, indices.size());
}

void add_rows_by_key(const Tensor& sums, const Tensor& rows, const Tensor& keys, int32_t skipped) {
  Stream& stream = rows.device().compute();
  const Sorter sorter = sorter_of(keys, sums.rows());
  sorter.sort(stream);
  const int32_t* sorted = sorter.sorted_keys.data<int32_t>();
  const int32_t* order = sorter.grouping.order.data<int32_t>();
  const Tensor continued = sums.like({divide_up(rows.rows(), kernels::kKeyBlock), rows.width()});
  stream.launch({continued.rows(), rows.width(), rows.dtype()},
                kernels::SumContinuedKeys{rows.matrix(), continued.matrix(), sorted, order,
                                          rows.rows(), rows.width()});
  stream.launch(rows.grid(),
                kernels::AddRowsByKey{rows.matrix(), sums.matrix(), sorted, order, rows.rows(),
                                      rows.width(), skipped, continued.matrix()});
}

Var embed(Tape& tape, const Tensor& ids, const Parameter& table, int32_t padding) {
  const Tensor rows = take_rows(table.value(), ids);
  Var out(table.exact_in_bf16 ? converted(rows, table.store->precision()) : rows);
  tape.record({table}, {out}, [&table, ids, padding, dout = out.grad] {
    add_rows_by_key(table.grad(), dout->take(), ids, padding);
  });
  return out;
}

}  // namespace moiety::ops
