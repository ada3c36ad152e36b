// A pass keeps some tensors of every layer until backward, and its peak comes when one op adds its
// own to those: the last layer's attention or experts, or the head. Sizes are bytes for each token,
// unless a function says that it gives all bytes.
#include "model/decoder/footprint.h"

#include <bit>

#include "runtime/ops/attention/fused.h"

namespace moiety {
namespace {

using Recompute = ExecutionOptions::Recompute;

constexpr double kWord = 4;  // an fp32 or an index

double real(int64_t value) { return static_cast<double>(value); }

// For each of a rank's own tokens, the rows that it
struct RowsPerToken {
  double sent = 0;     // sends on the first hop,
  double relayed = 0;  // gets as a relay,
  double fanned = 0;   // passes on within its host,
  double arrived = 0;  // gets for its own experts,
  double computed;     // and multiplies, one for each choice.
};

RowsPerToken rows_per_token(const config::Model& model, const PassShape& pass) {
  const double k = model.router().top_k();
  const auto [peers, hosts, senders] = pass.set;
  RowsPerToken rows{.computed = pass.load * k};
  if (peers == 1) return rows;
  if (pass.keeps_expert_outputs) return {k, 0, 0, rows.computed, rows.computed};
  const auto reached = [&](int64_t groups) {
    return pass.worst_routing ? std::min(k, real(groups)) : groups_reached(model, groups);
  };
  const auto received = [&](int64_t from, int64_t groups) {
    return std::min(real(from), pass.worst_routing ? rows.computed : pass.load * reached(groups));
  };
  rows.sent = reached(senders > 0 ? hosts : peers);
  rows.arrived = received(peers, peers);
  if (senders == 0) return rows;
  rows.relayed = received(senders, hosts);
  rows.fanned = received(senders * model.router().top_k(), peers);
  return rows;
}

class PassFootprint {
 public:
  PassFootprint(const config::Model& model, const PassShape& pass)
      : model_(model),
        pass_(pass),
        rows_(rows_per_token(model, pass)),
        heads_(heads_of(model)),
        halves_(pass.with_backward && pass.options.halves ? 2 : 1),
        tokens_(real(pass.sequences * pass.length)),
        half_tokens_(divide_up(pass.sequences, halves_) * pass.length),
        stored_(real(size_of(pass.precision))),
        row_(stored_ * model.width()),
        k_(model.router().top_k()),
        experts_(model.experts().count()),
        media_(media_cost(model, pass.items)) {}

  double peak() const {
    const double passing = std::max({in_attention(), in_moe(), in_dense(), in_media()});
    if (!pass_.with_backward) return inputs() + std::max(passing, in_head());
    const int layers = model_.layers();
    const int moe_layers = moe_layer_count(model_);
    const double largest_feed_forward =
        std::max(moe_layers > 0 ? kept_by_moe() : 0, moe_layers < layers ? kept_by_dense() : 0);
    // By the time of its attention's backward, a layer has let its feed-forward half go.
    const auto in_layer = [&](double feed_forward) {
      return std::max({in_attention() - feed_forward, in_moe(), in_dense(), in_head()});
    };
    const double block = kept_by_attention() + largest_feed_forward;
    if (pass_.options.recompute == Recompute::kBlocks) {
      const double kept = tokens_ * (layers * row_ + moe_layers * saved_routing());
      const double in_block =
          block + std::max({in_attention() - largest_feed_forward, in_moe(), in_dense()});
      return inputs() + media(media_.kept_recomputing) +
             std::max(kept + std::max(in_block, in_head()), in_media());
    }
    const double kept = layers * kept_by_attention() + moe_layers * kept_by_moe() +
                        (layers - moe_layers) * kept_by_dense();
    const double last = is_moe_layer(model_, layers - 1) ? kept_by_moe() : kept_by_dense();
    const double first = pass_.holds_first_gradients ? block + held_gradients() + passing : 0;
    return inputs() + media(media_.kept) + std::max({kept + in_layer(last), first, in_media()});
  }

 private:
  bool travels() const { return pass_.set.peers > 1; }
  double half() const { return real(half_tokens_); }
  double qkv() const { return stored_ * real(heads_.width()); }
  double queries() const { return stored_ * real(heads_.query_width()); }
  double media(double values) const { return stored_ * values * real(pass_.sequences); }
  // The choices that one sent row stands for.
  double fan() const { return pass_.keeps_expert_outputs ? 1 : k_; }

  // A row of the experts' scratch space.
  double scratch_row(int64_t width) const {
    return stored_ * real(pass_.tiling.small_tasks ? padded_width(width) : width);
  }
  double projection() const { return scratch_row(2 * int64_t{model_.experts().width()}); }
  double activation() const { return scratch_row(model_.experts().width()); }

  // These give all bytes.

  // The residual stream and its gradient, ids, positions, targets and dropout's keys, and RoPE's
  // table.
  double inputs() const {
    const auto positions = static_cast<int64_t>(std::bit_ceil<uint64_t>(pass_.length));
    return tokens_ * (3 * row_ + 12 * kWord) + kWord * real(positions * heads_.size);
  }

  // Both norms' inputs and outputs are counted here.
  double kept_by_attention() const {
    const bool normed = model_.attention().qk_norm() != config::Attention::NONE;
    const double rows = model_.norm().placement() == config::Norm::SANDWICH ? 6 : 4;
    double each = rows * row_ + queries() + qkv() * (normed ? 2 : 1);
    if (has_gated_fusion(model_)) {
      const Heads cross = cross_heads_of(model_);
      const double every = model_.cross_attention().every();
      each +=
          (3 * row_ + 2 * stored_ * real(cross.query_width()) + 2 * kWord * real(cross.queries)) *
          std::ceil(model_.layers() / every) / model_.layers();
    }
    const int64_t tokens = pass_.sequences * pass_.length;
    return tokens_ * each +
           (pass_.is_fused(nullptr)
                ? real(ops::fused_attention_kept_bytes(heads_, tokens, pass_.length, pass_.packed))
                : tokens_ * kWord * real(heads_.queries));
  }

  double kept_by_dense() const { return tokens_ * 3 * stored_ * model_.dense().width(); }

  double kept_by_moe() const {
    const bool splits = pass_.precision == DType::kBF16 && pass_.tiling.tensor_cores;
    const bool widens = pass_.precision == DType::kBF16 && !splits;
    // Logits, scores and shares; choices, gates and their grouping.
    double each = kWord * (3 * experts_ + 8 + 4 * k_ + (widens ? model_.width() : 0));
    each += rows_.relayed * 2 * kWord * k_ + rows_.arrived * (row_ + 3 * kWord * fan());
    if (pass_.options.recompute != Recompute::kExperts) each += rows_.computed * projection();
    if (pass_.keeps_expert_outputs) each += k_ * (row_ + kWord * k_);
    each +=
        3 * stored_ * model_.experts().shared_width() + (model_.experts().shared_gate() ? row_ : 0);
    // The router's weights as three bf16 terms, and their cosines.
    const double router = (splits ? 3 * row_ : 0) * experts_ + kWord * experts_ * experts_;
    return tokens_ * each + real(halves_) * router + real(pass_.sequences) * kWord * (experts_ + 8);
  }

  double saved_routing() const { return kWord * (travels() ? 3 * k_ + rows_.sent * fan() : k_); }

  // What is on its way between ranks, or waits to go, while other work runs.
  double in_flight() const { return (rows_.sent + std::max(rows_.relayed, rows_.arrived)) * row_; }

  double attention_scratch(const Heads& heads, bool fused, int64_t length, bool packed,
                           int64_t items = 1) const {
    const int64_t rows = half_tokens_ / pass_.length * items * length;
    if (fused) {
      const auto bytes = [&](bool backward) {
        return real(ops::fused_attention_scratch_bytes({heads, backward, {pass_.repeatable}}, rows,
                                                       length, 0, packed));
      };
      return std::max(bytes(false), bytes(pass_.with_backward));
    }
    // Scores and weights with their gradients, and the fp32 sums for keys and values.
    const Tiling& tiling = pass_.tiling;
    const int64_t at_once = tiling.small_tasks ? pass_.workers : heads.keys;
    const int64_t height =
        (tiling.small_tasks ? smaller(1 + length / 2048, 3) : 1) * tiling.attention_queries;
    const double score = pass_.precision == DType::kF32 ? kWord : kWord + stored_;
    return real(at_once) * (2 * score * real(smaller(length, height) * padded_width(length)) +
                            2 * kWord * real(length * heads.size));
  }

  double cross_attention_scratch() const {
    const int64_t keys = media_.gated_features;
    if (keys == 0) return 0;
    const Heads heads = cross_heads_of(model_);
    if (!pass_.is_fused(&heads))
      return attention_scratch(heads, false, larger(keys, pass_.length), false);
    const int64_t sequences = half_tokens_ / pass_.length;
    return real(ops::fused_cross_attention_scratch_bytes(
        {heads, pass_.with_backward, {pass_.repeatable}},
        {larger(std::ssize(kMedia), media_.gated_items) * sequences, pass_.length, keys,
         keys * sequences}));
  }

  double in_attention() const {
    double scratch = attention_scratch(heads_, pass_.is_fused(nullptr), pass_.length, pass_.packed);
    if (model_.attention().modality_bias()) scratch += half() * kWord * 9 * real(heads_.queries);
    scratch = std::max(scratch, cross_attention_scratch());
    const double own = pass_.with_backward ? qkv() + queries() + row_ : 2 * qkv() + queries();
    return scratch + half() * (own + row_) + (halves_ > 1 ? half() * in_flight() : 0);
  }

  // The buffers at both ends of the first hop, at the fullest moment of either pass.
  double in_first_hop(int64_t chunks) const {
    const double sent = rows_.sent;
    const double received = rows_.relayed > 0 ? rows_.relayed : rows_.arrived;
    const double working =
        chunks > 1 ? 2 * sent + received : std::max(sent + rows_.relayed, received);
    const double waiting = halves_ > 1 ? std::max(2 * sent + rows_.relayed, sent + received) : 0;
    return half() * (working + waiting) * (row_ + 2 * kWord * fan());
  }

  double in_moe() const {
    if (moe_layer_count(model_) == 0) return 0;
    const int64_t chunks = travels() ? pass_.options.chunks : 1;
    const double chunk = real(divide_up(half_tokens_, chunks));
    const double computed = chunk * rows_.computed;
    const double block = pass_.workers * std::min(computed, real(pass_.tiling.expert_rows));
    const bool reprojects = !pass_.with_backward || pass_.options.recompute == Recompute::kExperts;
    // A weight gradient that waits for a transfer needs every row, and not just a block.
    const double lasting = pass_.with_backward && travels() ? std::max(computed, block) : block;
    // A block's gathered rows are gone when the experts' rows are summed.
    double bytes = computed * row_ + lasting * (activation() + (reprojects ? projection() : 0)) +
                   std::max(block * scratch_row(model_.width()), chunk * rows_.arrived * row_);
    bytes += in_first_hop(chunks);
    if (rows_.relayed > 0)
      bytes += chunk * std::max(rows_.fanned, rows_.arrived) * (row_ + 4 * kWord * k_);
    if (pass_.keeps_expert_outputs) bytes += half() * k_ * row_;
    // Sorting, and the router's own gradients.
    bytes += half() * kWord * (8 * fan() * std::max(k_ / fan(), rows_.arrived) + 3 * experts_);
    if (!pass_.with_backward) bytes += tokens_ * (rows_.arrived + 1) * row_;
    return bytes + half() * (row_ + 4 * stored_ * model_.experts().shared_width());
  }

  double in_dense() const {
    if (moe_layer_count(model_) == model_.layers()) return 0;
    return half() * (3 * stored_ * model_.dense().width() + 2 * row_) + tokens_ * in_flight();
  }

  // The gradients that the first layer's weight gradients wait with.
  double held_gradients() const {
    const int64_t inner = larger(model_.dense().width(), model_.experts().shared_width());
    return tokens_ * (qkv() + 3 * row_ + 2 * stored_ * real(inner) + rows_.arrived * row_ +
                      rows_.computed * (activation() + projection()));
  }

  double in_head() const {
    const int64_t words = model_.heads().language() ? model_.vocabulary() : 1;
    const int64_t rows =
        smaller(half_tokens_, larger(512, pass_.tiling.logits / words / 128 * 128));
    // Accuracy on answers takes the fp32 logits of 128 rows.
    const double logits =
        std::max(stored_ * real(rows * padded_width(words)),
                 pass_.with_backward ? 0 : kWord * real(smaller(128, half_tokens_) * words));
    return logits + tokens_ * row_ + (halves_ > 1 ? half() * in_flight() : 0);
  }

  double in_media() const {
    double scratch = 0;
    for (const auto& [heads, length, items] : media_.attention) {
      scratch =
          std::max(scratch, attention_scratch(heads, pass_.is_fused(&heads), length, true, items));
    }
    return media(2 * media_.passing) + scratch + (takes_media(model_) ? tokens_ * 2 * row_ : 0);
  }

  const config::Model& model_;
  const PassShape& pass_;
  RowsPerToken rows_;
  Heads heads_;
  int64_t halves_;
  double tokens_;
  int64_t half_tokens_;  // of the larger half, or all
  double stored_;        // bytes of a value
  double row_;           // of the model's width
  double k_, experts_;
  MediaCost media_;
};

}  // namespace

double groups_reached(const config::Model& model, int64_t groups) {
  const double experts = model.experts().count();
  const double outside = experts - experts / static_cast<double>(groups);
  double missed = 1;
  for (int choice = 0; choice < model.router().top_k() && experts > 0; ++choice) {
    missed *= std::max(0.0, outside - choice) / (experts - choice);
  }
  return static_cast<double>(groups) * (1 - missed);
}

double pass_bytes(const config::Model& model, const PassShape& pass) {
  return PassFootprint(model, pass).peak();
}

}  // namespace moiety
