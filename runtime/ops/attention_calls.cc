#include "runtime/ops/attention_calls.h"

#include <numeric>

#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/gather.h"

namespace moiety::ops::fused {
namespace {

constexpr int64_t kAlignedLengths = 4;

// int32, with an aligned row for each call's keys, and a last row for every call's queries. Padded
// queries are not masked: they are zeros with no gradient, and this way their log-sums are finite.
Tensor lengths_for(Device& device, const AttentionShape& call, const Side& keys) {
  const int64_t rows = std::ssize(keys.members) / call.batch + 1;
  const int64_t width = round_up(call.batch, kAlignedLengths);
  std::vector<int32_t> lengths(rows * width, static_cast<int32_t>(call.queries));
  for (int64_t index = 0; index < std::ssize(keys.members); ++index) {
    lengths[index / call.batch * width + index % call.batch] =
        static_cast<int32_t>(keys.members[index].size());
  }
  return Tensor::from_host(device, lengths).reshaped({rows, width});
}

// Adds up the calls' shares of one key head's dK and dV, in fp32 and in the order of the calls.
class KeySums {
 public:
  KeySums(Device& device, const Cut& cut)
      : stream_(device.compute()),
        size_(cut.whole().head_size),
        sums_(device, DType::kF32, {cut.whole().keys, 2 * size_}),
        share_(device, DType::kBF16, {cut.largest_shape().keys, 2 * size_}) {
    std::vector<int32_t> numbers(share_.rows());
    std::iota(numbers.begin(), numbers.end(), 0);
    row_numbers_ = Tensor::from_host(device, numbers);
  }

  Matrix share() const { return share_.matrix(); }
  void clear() const { sums_.clear(); }

  // The share starts at `first_key`.
  void add_share(int64_t first_key, Range keys) const {
    const int32_t* rows = row_numbers_.data<int32_t>();
    stream_.launch(
        {keys.size(), 2 * size_, DType::kBF16},
        kernels::AddRowsByKey{share().from(keys.begin - first_key), sums_.matrix().from(keys.begin),
                              rows, rows, keys.size(), 2 * size_});
  }

  void store(Matrix dk, Matrix dv) const {
    for (const auto& [column, out] : {std::pair(int64_t{0}, dk), std::pair(size_, dv)}) {
      stream_.launch(
          {sums_.rows(), size_, DType::kBF16},
          kernels::CastFromFloat{sums_.matrix().from(0, column), out, size_, sums_.rows() * size_});
    }
  }

 private:
  Stream& stream_;
  int64_t size_;
  Tensor sums_, share_, row_numbers_;
};

class Caller {
 public:
  Caller(const Calls& calls, const Side& keys, const Operands& dense, const Tensor& lse)
      : device_(lse.device()),
        cut_(calls.cut),
        keys_(keys),
        dense_(dense),
        lse_(lse.data<float>()),
        workspace_(device_, DType::kI32, {divide_up(calls.workspace_bytes, size_of(DType::kI32))}) {
    if (whole_.padded) lengths_ = lengths_for(device_, step_, keys);
    if (cut_.splits_keys()) sums_.emplace(device_, cut_);
  }

  void run() const {
    for (int64_t sequence = 0; sequence < whole_.batch; sequence += step_.batch) {
      for (int64_t key_head = 0; key_head < whole_.key_heads; key_head += step_.key_heads) {
        run_key_heads(sequence, key_head);
      }
    }
  }

 private:
  void run_key_heads(int64_t sequence, int64_t key_head) const {
    if (sums_) sums_->clear();
    const int64_t end = (key_head + step_.key_heads) * whole_.group();
    for (int64_t head = key_head * whole_.group(); head < end; head += step_.query_heads) {
      for (int64_t block = 0; block < cut_.blocks(); ++block) {
        call(sequence, head, block);
        if (!sums_) continue;
        const Range seen =
            whole_.padded ? Range{0, keys_.members[sequence].size()} : cut_.keys_seen_by(block);
        sums_->add_share(cut_.keys_of(block).begin, seen);
      }
    }
    if (!sums_) return;
    const Matrix dk = dense_.dkv.from(sequence * whole_.keys, key_head * whole_.head_size);
    sums_->store(dk, dk.from(0, whole_.key_heads * whole_.head_size));
  }

  void call(int64_t sequence, int64_t head, int64_t block) const {
    const int64_t size = whole_.head_size;
    const int64_t first_query = cut_.queries_of(block).begin;
    const auto queries_in = [&](Matrix matrix) {
      return matrix.from(sequence * whole_.queries + first_query, head * size).data;
    };
    const auto keys_in = [&](Matrix matrix, int64_t first_head) {
      return matrix
          .from(sequence * whole_.keys + cut_.keys_of(block).begin,
                (first_head + head / whole_.group()) * size)
          .data;
    };
    AttentionData data{
        queries_in(dense_.q), keys_in(dense_.kv, 0), keys_in(dense_.kv, whole_.key_heads),
        queries_in(dense_.out),
        lse_ + (sequence * whole_.query_heads + head) * whole_.queries + first_query};
    if (whole_.padded) {
      data.query_lengths = lengths_.data<int32_t>() + lengths_.size() - lengths_.width();
      data.key_lengths = lengths_.data<int32_t>() + sequence / step_.batch * lengths_.width();
    }
    const bool backward = cut_.pass() == AttentionPass::kBackward;
    if (backward) {
      data.dout = queries_in(dense_.dout);
      data.dq = queries_in(dense_.dq);
      data.dk = sums_ ? sums_->share().data : keys_in(dense_.dkv, 0);
      data.dv = sums_ ? sums_->share().from(0, size).data : keys_in(dense_.dkv, whole_.key_heads);
    }
    const Interval named =
        device_.compute().launching(backward ? "fused attention backward" : "fused attention");
    device_.fused_attention()->run(cut_.shape_of(block), cut_.pass(), data, workspace_.raw());
  }

  Device& device_;
  const Cut& cut_;
  const AttentionShape& whole_ = cut_.whole();
  AttentionShape step_ = cut_.largest_shape();
  const Side& keys_;
  const Operands& dense_;
  float* lse_;
  Tensor workspace_;
  Tensor lengths_;
  std::optional<KeySums> sums_;
};

}  // namespace

void call_library(const Calls& calls, const Side& keys, const Operands& dense, const Tensor& lse) {
  Caller(calls, keys, dense, lse).run();
}

int64_t lengths_bytes(int64_t sequences) {
  return (sequences + 1) * kAlignedLengths * size_of(DType::kI32);
}

}  // namespace moiety::ops::fused
