#include "runtime/ops/attention/schedule.h"

#include <bit>
#include <map>
#include <span>

namespace moiety::ops::fused {
namespace {

constexpr int64_t kMostRowsInBatch = 1 << 15;

int64_t power_of_two_within(int64_t count) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(count));
}

int64_t divisor_below(int64_t divisor, int64_t number) {
  int64_t next = divisor - 1;
  while (number % next != 0) --next;
  return next;
}

Side side_of(std::span<const Span> spans, Range Span::* rows, int64_t length) {
  Side side{{}, length};
  for (const Span& span : spans) {
    const Range own = span.*rows;
    const bool follows = side.members.empty() || own.begin == side.members.back().end;
    side.in_place = side.in_place && follows && own.size() == length;
    side.members.push_back(own);
    side.real_rows += own.size();
  }
  return side;
}

// Gives nothing, and sets `objection`, if no cut will do.
std::optional<Calls> prepare_calls(FusedAttention& library, const AttentionShape& whole,
                                   AttentionPass pass, std::string& objection) {
  std::optional<Cut> cut = Cut(whole, pass, library.limits());
  const int64_t planned = cut->planned_bytes(library.limits().repeatable);
  for (; cut; cut = cut->finer()) {
    const int64_t most = planned - cut->summing_bytes();
    int64_t bytes = 0;  // the largest workspace among the cut's calls
    for (int64_t block = cut->blocks() - 1; block >= 0 && bytes <= most; --block) {
      const FusedAttention::Support support = library.prepare(cut->shape_of(block), pass);
      if (!support.objection.empty()) {
        objection = concat("cuDNN has no kernel: ", support.objection);
        return std::nullopt;
      }
      bytes = larger(bytes, support.workspace_bytes);
    }
    if (bytes <= most) return Calls{*cut, bytes};
  }
  objection = concat("cuDNN asks for more workspace than the ", planned, " bytes planned");
  return std::nullopt;
}

// Takes as many of the spans as make a batch.
void add_batch(FusedAttention& library, AttentionShape shape, bool with_backward,
               std::span<const Span>& left, Schedule& schedule) {
  shape = batch_shape(shape, std::ssize(left), standard_length(left.front().queries.size()),
                      standard_length(left.front().keys.size()));
  Batch batch{side_of(left.first(shape.batch), &Span::queries, shape.queries),
              side_of(left.first(shape.batch), &Span::keys, shape.keys)};
  left = left.subspan(shape.batch);
  // In place, one span's gradients would overwrite another's.
  if (schedule.shares_keys) batch.keys.in_place = false;
  // A causal query sees no later key, and so no padding.
  shape.padded = !shape.causal && batch.keys.real_rows < batch.keys.padded_rows();
  batch.forward = prepare_calls(library, shape, AttentionPass::kForward, schedule.objection);
  if (batch.forward && with_backward) {
    batch.backward = prepare_calls(library, shape, AttentionPass::kBackward, schedule.objection);
  }
  schedule.batches.push_back(std::move(batch));
}

}  // namespace

int64_t standard_length(int64_t length) {
  return round_up(length, larger(power_of_two_within(length) / 2, kLengthUnit));
}

AttentionShape shape_for(const Heads& heads, const AttentionOptions& options) {
  return {.query_heads = heads.queries,
          .key_heads = heads.keys,
          .head_size = heads.size,
          .value_size = heads.value_size,
          .scale = options.scale.value_or(softmax_scale(heads.size)),
          .causal = options.causal,
          .window = options.window,
          .out = {heads.output_width(), heads.value_size}};
}

AttentionShape batch_shape(AttentionShape shape, int64_t sequences, int64_t queries, int64_t keys) {
  const int64_t most = larger(kMostRowsInBatch / larger(queries, keys), 1);
  shape.batch = power_of_two_within(smaller(sequences, most));
  shape.queries = queries;
  shape.keys = keys;
  return shape;
}

Cut::Cut(const AttentionShape& whole, AttentionPass pass, const AttentionLimits& limits)
    : whole_(whole), pass_(pass) {
  if (pass == AttentionPass::kForward || !limits.repeatable) return;
  while (largest_shape().scores() > limits.most_scores) {
    const std::optional<Cut> next = finer();
    if (!next) return;
    *this = *next;
  }
}

std::optional<Cut> Cut::finer() const {
  Cut next = *this;
  if (sequences_ > 1) {
    next.sequences_ = divisor_below(sequences_, whole_.batch);
  } else if (key_heads_ > 1) {
    next.key_heads_ = divisor_below(key_heads_, whole_.key_heads);
  } else if (group_ > 1) {
    next.group_ = divisor_below(group_, whole_.group());
  } else if (queries_ > kLengthUnit) {
    next.queries_ =
        kLengthUnit * divisor_below(queries_ / kLengthUnit, whole_.queries / kLengthUnit);
  } else {
    return std::nullopt;
  }
  return next;
}

Range Cut::keys_seen_by(int64_t block) const {
  if (!whole_.causal) return {0, whole_.keys};
  const Range queries = queries_of(block);
  return {whole_.window == 0 ? 0 : larger(queries.begin + 1 - whole_.window, 0), queries.end};
}

Range Cut::keys_of(int64_t block) const {
  const Range seen = keys_seen_by(block);
  return {seen.begin / kLengthUnit * kLengthUnit, seen.end};
}

AttentionShape Cut::shape_of(int64_t block) const {
  AttentionShape shape = whole_;
  shape.batch = sequences_;
  shape.queries = queries_;
  shape.keys = keys_of(block).size();
  shape.query_heads = key_heads_ * group_;
  shape.key_heads = key_heads_;
  if (shape.window >= shape.keys) shape.window = 0;
  // A share of dK and dV goes to rows of its own, with one head of each.
  shape.dk = splits_keys() ? HeadStrides{shape.kv_size(), shape.head_size} : shape.k;
  shape.dv = splits_keys() ? HeadStrides{shape.kv_size(), shape.value_size} : shape.v;
  return shape;
}

// One key head's dK and dV: their sums in fp32, and one call's share in bf16 with its rows'
// numbers.
int64_t Cut::summing_bytes() const {
  if (!splits_keys()) return 0;
  const int64_t width = whole_.kv_size();
  return whole_.keys * width * size_of(DType::kF32) +
         largest_shape().keys * (width * size_of(DType::kBF16) + size_of(DType::kI32));
}

Schedule schedule_for(FusedAttention& library, const AttentionShape& shape,
                      const std::vector<Span>& spans, bool with_backward) {
  Schedule schedule;
  std::map<std::pair<int64_t, int64_t>, std::vector<Span>> by_lengths;
  int64_t last_first_key = -1;
  for (const Span& span : spans) {
    if (span.queries.size() == 0) continue;
    if (std::exchange(last_first_key, span.keys.begin) == span.keys.begin) {
      schedule.shares_keys = true;
    }
    by_lengths[{standard_length(span.queries.size()), standard_length(span.keys.size())}].push_back(
        span);
  }
  for (const auto& [lengths, alike] : by_lengths) {
    for (std::span<const Span> left = alike; !left.empty() && schedule.objection.empty();) {
      add_batch(library, shape, with_backward, left, schedule);
    }
  }
  return schedule;
}

}  // namespace moiety::ops::fused
