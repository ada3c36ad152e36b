// The library sees only dense batches of a few standard sizes, since it compiles each new one.
// Sequences of such a length are used where they lie. Others are copied out and padded with zeros,
// which needs no mask: no real query sees a later key, and a padded query has no gradient.
#include "runtime/ops/fused_attention.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <span>

#include "runtime/core/fused_attention.h"
#include "runtime/kernels/gather.h"

namespace moiety::ops {
namespace {

using LibraryPass = FusedAttention::Pass;

constexpr int64_t kLengthUnit = 128;
constexpr int64_t kMostRowsInCall = 1 << 15;

// 128, 256, 384, 512, 768, 1024, 1536 and so on.
int64_t standard_length(int64_t length) {
  const auto half = static_cast<int64_t>(std::bit_floor<uint64_t>(length) / 2);
  return round_up(length, larger(half, kLengthUnit));
}

// Some sequences of one standard length. Each call takes `shape.key_heads` of their key heads.
struct DenseBatch {
  AttentionShape shape;
  int64_t first_row = 0;
  Tensor sources = {};   // int32: each row's own, or kNone. Undefined if the rows lie in place
  Tensor log_sums = {};  // one row for each call

  int64_t rows() const { return shape.batch * shape.length; }

  // Where the library finds or puts the batch's rows of `all`.
  Tensor room_for(const Tensor& all) const {
    return sources.defined() ? all.like({rows(), all.width()})
                             : all.slice({first_row, first_row + rows()});
  }

  Tensor gathered(const Tensor& all) const {
    Tensor dense = room_for(all);
    if (sources.defined()) {
      all.device().compute().launch(
          dense.grid(), kernels::SumGathered{all.matrix(), dense.matrix(), sources.data<int32_t>(),
                                             1, all.width()});
    }
    return dense;
  }

  void put_back(const Tensor& dense, const Tensor& all) const {
    if (!sources.defined()) return;
    all.device().compute().launch(
        dense.grid(),
        kernels::ScatterRows{dense.matrix(), all.matrix(), sources.data<int32_t>(), all.width()});
  }
};

// The largest standard shape for at most `sequences` that keeps within the library's bound.
std::optional<AttentionShape> largest_shape(const Heads& heads, int64_t sequences, int64_t length,
                                            int64_t window, int64_t most_scores) {
  const int64_t group = heads.queries / heads.keys;
  const int64_t most_key_heads = most_scores / (group * length * length);
  if (most_key_heads == 0) return std::nullopt;
  int64_t key_heads = smaller(heads.keys, most_key_heads);
  while (heads.keys % key_heads != 0) --key_heads;
  const int64_t batch =
      smaller(sequences, smaller(most_key_heads / heads.keys, kMostRowsInCall / length));
  return AttentionShape{.batch = static_cast<int64_t>(std::bit_floor<uint64_t>(larger(batch, 1))),
                        .length = length,
                        .query_heads = key_heads * group,
                        .key_heads = key_heads,
                        .head_size = heads.size,
                        .window = window < length ? window : 0,
                        .qkv_stride = heads.width(),
                        .out_stride = heads.query_width()};
}

DenseBatch dense_batch(Device& device, const AttentionShape& shape,
                       std::span<const Range> members) {
  DenseBatch batch{shape, members.front().begin};
  const bool in_place =
      members.back().end - batch.first_row == batch.rows() &&
      std::ranges::all_of(members, [&](Range rows) { return rows.size() == shape.length; });
  if (in_place) return batch;
  std::vector<int32_t> sources(batch.rows(), kernels::kNone);
  auto place = sources.begin();
  for (const Range& rows : members) {
    std::iota(place, place + rows.size(), static_cast<int32_t>(rows.begin));
    place += shape.length;
  }
  batch.sources = Tensor::from_host(device, sources);
  return batch;
}

std::optional<std::vector<DenseBatch>> dense_batches(Device& device, const Heads& heads,
                                                     const std::vector<Span>& spans, int64_t window,
                                                     bool with_backward) {
  FusedAttention& library = *device.fused_attention();
  std::map<int64_t, std::vector<Range>> by_length;
  for (const Span& span : spans) {
    if (span.queries.size() > 0)
      by_length[standard_length(span.queries.size())].push_back(span.queries);
  }
  std::vector<DenseBatch> batches;
  for (const auto& [length, all] : by_length) {
    for (std::span<const Range> left = all; !left.empty();) {
      const auto shape =
          largest_shape(heads, std::ssize(left), length, window, library.most_scores());
      if (!shape || !library.workspace_bytes(*shape, LibraryPass::kForward) ||
          (with_backward && !library.workspace_bytes(*shape, LibraryPass::kBackward))) {
        return std::nullopt;
      }
      DenseBatch& batch =
          batches.emplace_back(dense_batch(device, *shape, left.first(shape->batch)));
      batch.log_sums = Tensor(device, DType::kF32,
                              {heads.keys / shape->key_heads, batch.rows() * shape->query_heads});
      left = left.subspan(shape->batch);
    }
  }
  return batches;
}

// The gradients are undefined going forward.
struct DenseRows {
  Tensor qkv, out, dout = {}, dqkv = {};
};

void call_library(const DenseBatch& batch, const Heads& heads, const DenseRows& rows) {
  Device& device = rows.qkv.device();
  FusedAttention& library = *device.fused_attention();
  const bool backward = rows.dout.defined();
  const LibraryPass pass = backward ? LibraryPass::kBackward : LibraryPass::kForward;
  const Tensor workspace(
      device, DType::kI32,
      {divide_up(*library.workspace_bytes(batch.shape, pass), size_of(DType::kI32))});
  const auto at = [](const Tensor& tensor, int64_t column) {
    return tensor.defined() ? tensor.matrix().from(0, column).data : nullptr;
  };
  for (int64_t call = 0; call < batch.log_sums.rows(); ++call) {
    const int64_t q = call * batch.shape.query_heads * heads.size;
    const int64_t k = heads.query_width() + call * batch.shape.key_heads * heads.size;
    const int64_t v = k + heads.key_width();
    const Interval named =
        device.compute().launching(backward ? "fused attention backward" : "fused attention");
    library.run(batch.shape, pass,
                {at(rows.qkv, q), at(rows.qkv, k), at(rows.qkv, v), at(rows.out, q),
                 batch.log_sums.matrix().fp32_row(call), at(rows.dout, q), at(rows.dqkv, q),
                 at(rows.dqkv, k), at(rows.dqkv, v)},
                workspace.raw());
  }
}

}  // namespace

std::optional<Var> fused_attention(Tape& tape, const Var& qkv, const Heads& heads,
                                   const std::vector<Span>& spans, int64_t window) {
  const Tensor& x = qkv.value;
  if (x.dtype() != DType::kBF16 || heads.size % 8 != 0 || !rows_are_aligned(x.matrix()) ||
      x.device().fused_attention() == nullptr) {
    return std::nullopt;
  }
  auto batches = dense_batches(x.device(), heads, spans, window, tape.recording());
  if (!batches) return std::nullopt;
  Var out(x.like({x.rows(), heads.query_width()}));
  for (const DenseBatch& batch : *batches) {
    const DenseRows rows{batch.gathered(x), batch.room_for(out.value)};
    call_library(batch, heads, rows);
    batch.put_back(rows.out, out.value);
  }
  tape.record([batches = std::move(*batches), heads, qkv, out] {
    const Tensor dout = out.grad->take();
    const Tensor dqkv = qkv.value.like();
    for (const DenseBatch& batch : batches) {
      const DenseRows rows{batch.gathered(qkv.value), batch.gathered(out.value),
                           batch.gathered(dout), batch.room_for(dqkv)};
      call_library(batch, heads, rows);
      batch.put_back(rows.dqkv, dqkv);
    }
    qkv.grad->add(dqkv);
  });
  return out;
}

}  // namespace moiety::ops
