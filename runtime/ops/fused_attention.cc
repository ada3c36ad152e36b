// The library sees only dense batches of standard sizes. Sequences of such a length are used where
// they lie. Others are copied out and padded with zeros, one batch at a time.
#include "runtime/ops/fused_attention.h"

#include <algorithm>
#include <iostream>
#include <numeric>

#include "runtime/kernels/gather.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/attention_calls.h"

namespace moiety::ops {
namespace {

using fused::Operands;

// Moves one side of a batch between the op's tensors and the library's. It owns the copies.
class DenseRows {
 public:
  DenseRows(Device& device, const fused::Side& side, int64_t width)
      : device_(device), side_(side), grid_{side.padded_rows(), width, DType::kBF16} {
    if (side.in_place) return;
    host_sources_.resize(side.padded_rows(), kernels::kNone);
    auto place = host_sources_.begin();
    for (const Range rows : side.members) {
      std::iota(place, place + rows.size(), static_cast<int32_t>(rows.begin));
      place += side.length;
    }
    sources_ = Tensor::from_host(device, host_sources_);
  }

  // Where the library finds or puts the batch's rows of `all`.
  Matrix room_for(Matrix all) {
    if (side_.in_place) return all.from(side_.members.front().begin);
    return copies_.emplace_back(device_, DType::kBF16, Shape{grid_.rows, grid_.width}).matrix();
  }

  Matrix gathered(Matrix all) {
    const Matrix dense = room_for(all);
    if (side_.in_place) return dense;
    device_.compute().launch(
        grid_, kernels::SumGathered{all, dense, sources_.data<int32_t>(), 1, grid_.width});
    return dense;
  }

  void put_back(Matrix dense, Matrix all) const {
    if (side_.in_place) return;
    device_.compute().launch(
        grid_, kernels::ScatterRows{dense, all, sources_.data<int32_t>(), grid_.width});
  }

  // For copied rows that are in several sequences: adds to fp32 `sums`, in the sequences' order.
  void add_back(Matrix dense, Matrix sums) const {
    const auto source_of = [&](int32_t row) { return host_sources_[row]; };
    std::vector<int32_t> order;
    for (int32_t row = 0; row < grid_.rows; ++row) {
      if (source_of(row) != kernels::kNone) order.push_back(row);
    }
    std::ranges::stable_sort(order, {}, source_of);
    std::vector<int32_t> targets(order.size());
    std::ranges::transform(order, targets.begin(), source_of);
    const Tensor sorted = Tensor::from_host(device_, targets);
    const Tensor rows = Tensor::from_host(device_, order);
    device_.compute().launch({rows.size(), grid_.width, DType::kBF16},
                             kernels::AddRowsByKey{dense, sums, sorted.data<int32_t>(),
                                                   rows.data<int32_t>(), rows.size(), grid_.width});
  }

 private:
  Device& device_;
  const fused::Side& side_;
  Grid grid_;
  std::vector<int32_t> host_sources_;  // each dense row's own, or kNone
  Tensor sources_;
  std::vector<Tensor> copies_;
};

// One op's batches, and what forward leaves for backward.
class FusedOp {
 public:
  // Nothing if the op must do without the library. `kv` is read only for its alignment.
  static std::optional<FusedOp> prepare(const Tensor& q, Matrix kv, const fused::Request& request) {
    // fp32 is ruled out first, so that it never starts the library.
    FusedAttention* library = q.dtype() == DType::kBF16 ? q.device().fused_attention() : nullptr;
    const bool biased = request.rule.bias.table != nullptr;
    if (library == nullptr ||
        !fused_attention_obstacle(library->limits(), q.dtype(), request.heads, biased).empty()) {
      return std::nullopt;
    }
    fused::Schedule schedule = fused::schedule_for(*library, request);
    if (!rows_are_aligned(q.matrix()) || !rows_are_aligned(kv)) {
      schedule.objection = "its rows are not aligned";
    }
    if (schedule.objection.empty()) return FusedOp(q.device(), request.heads, std::move(schedule));
    if (library->first_fallback()) {
      std::cerr << concat("note: attention with heads of ", request.heads.size,
                          " runs from GEMMs, which is slower: ", schedule.objection, "\n");
    }
    return std::nullopt;
  }

  bool shares_keys() const { return schedule_.shares_keys; }

  void forward(const Operands& all) {
    for (const fused::Batch& batch : schedule_.batches) {
      DenseRows queries(*device_, batch.queries, heads_.query_width());
      DenseRows keys(*device_, batch.keys, 2 * heads_.key_width());
      const Operands dense{queries.gathered(all.q), keys.gathered(all.kv),
                           queries.room_for(all.out)};
      const Tensor lse = attend(batch, dense);
      queries.put_back(dense.out, all.out);
      // Very short sequences would keep mostly padding, and cost little to attend to again.
      const bool keeps = batch.queries.padded_rows() <= 2 * batch.queries.real_rows();
      lse_.push_back(keeps && batch.backward ? lse : Tensor());
    }
  }

  // If spans share keys, `all.dkv` is fp32, and is added to.
  void backward(const Operands& all) const {
    for (size_t index = 0; index < lse_.size(); ++index) {
      const fused::Batch& batch = schedule_.batches[index];
      const Tensor& kept = lse_[index];
      DenseRows queries(*device_, batch.queries, heads_.query_width());
      DenseRows keys(*device_, batch.keys, 2 * heads_.key_width());
      const Operands dense{queries.gathered(all.q),
                           keys.gathered(all.kv),
                           kept.defined() ? queries.gathered(all.out) : queries.room_for(all.out),
                           queries.gathered(all.dout),
                           queries.room_for(all.dq),
                           keys.room_for(all.dkv)};
      fused::call_library(*batch.backward, batch.keys, dense,
                          kept.defined() ? kept : attend(batch, dense));
      queries.put_back(dense.dq, all.dq);
      shares_keys() ? keys.add_back(dense.dkv, all.dkv) : keys.put_back(dense.dkv, all.dkv);
    }
  }

 private:
  FusedOp(Device& device, const Heads& heads, fused::Schedule schedule)
      : device_(&device), heads_(heads), schedule_(std::move(schedule)) {}

  // Returns the log-sums.
  Tensor attend(const fused::Batch& batch, const Operands& dense) const {
    Tensor lse(*device_, DType::kF32, {batch.queries.padded_rows() * heads_.queries});
    fused::call_library(*batch.forward, batch.keys, dense, lse);
    return lse;
  }

  Device* device_;
  Heads heads_;
  fused::Schedule schedule_;
  std::vector<Tensor> lse_;  // for each batch; undefined if backward must find them again
};

}  // namespace

std::string fused_attention_obstacle(const AttentionLimits& limits, DType precision,
                                     const Heads& heads, bool biased) {
  if (precision != DType::kBF16) return "cuDNN needs bf16";
  if (biased) return "cuDNN does not take the modality bias";
  if (heads.size % 8 != 0 || heads.size > limits.largest_head) {
    return concat("cuDNN needs a head size that is a multiple of 8, and at most ",
                  limits.largest_head, " on this GPU, not ", heads.size);
  }
  return "";
}

std::string fused_attention_objection(FusedAttention& library, const Heads& heads,
                                      const std::vector<Span>& spans, const AttentionRule& rule,
                                      bool cross) {
  return fused::schedule_for(library, {heads, spans, rule, cross, true}).objection;
}

std::optional<Var> fused_attention(Tape& tape, const Var& qkv, const Heads& heads,
                                   const std::vector<Span>& spans, const AttentionRule& rule) {
  const Tensor& x = qkv.value;
  const auto keys_in = [heads](const Tensor& rows) {
    return rows.matrix().from(0, heads.query_width());
  };
  auto op = FusedOp::prepare(x, keys_in(x), {heads, spans, rule, false, tape.recording()});
  if (!op) return std::nullopt;
  Var out(x.like({x.rows(), heads.query_width()}));
  op->forward({x.matrix(), keys_in(x), out.value.matrix()});
  tape.record([op = std::move(*op), keys_in, qkv, out] {
    const Tensor dout = out.grad->take();
    const Tensor dqkv = qkv.value.like();
    op.backward({qkv.value.matrix(), keys_in(qkv.value), out.value.matrix(), dout.matrix(),
                 dqkv.matrix(), keys_in(dqkv)});
    qkv.grad->add(dqkv);
  });
  return out;
}

std::optional<Var> fused_cross_attention(Tape& tape, const Var& q, const Var& kv,
                                         const Heads& heads, const std::vector<Span>& spans,
                                         float temperature) {
  const AttentionRule rule{.causal = false, .temperature = temperature};
  auto op =
      FusedOp::prepare(q.value, kv.value.matrix(), {heads, spans, rule, true, tape.recording()});
  if (!op) return std::nullopt;
  Var out(Tensor::zeros(q.value.device(), DType::kBF16, q.value.shape()));
  op->forward({q.value.matrix(), kv.value.matrix(), out.value.matrix()});
  tape.record([op = std::move(*op), q, kv, out] {
    Device& device = q.value.device();
    const Tensor dout = out.grad->take();
    const Tensor dq = Tensor::zeros(device, DType::kBF16, q.value.shape());
    const Tensor dkv =
        Tensor::zeros(device, op.shares_keys() ? DType::kF32 : DType::kBF16, kv.value.shape());
    op.backward({q.value.matrix(), kv.value.matrix(), out.value.matrix(), dout.matrix(),
                 dq.matrix(), dkv.matrix()});
    q.grad->add(dq);
    kv.grad->add(converted(dkv, DType::kBF16));
  });
  return out;
}

}  // namespace moiety::ops
