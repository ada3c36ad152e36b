// What modules cost, worked out with no device. The memory plan and `plan` both ask them.
#pragma once

#include <functional>
#include <string>

#include "model/batch.h"
#include "parallel/options.h"
#include "runtime/core/tensor.h"
#include "runtime/ops/attention/attention.h"
#include "runtime/ops/attention/fused.h"

namespace moiety {

inline constexpr double kWord = 4;  // the bytes of an fp32 or an index

inline double real(int64_t value) { return static_cast<double>(value); }

// The largest expert-parallel group.
struct GroupShape {
  int64_t ranks = 1;
  int64_t hosts = 1;
  int64_t senders = 0;  // the most that send to one relay; 0 if tokens are not relayed
};

// One kind of attention in a model, at its longest.
struct AttentionSite {
  std::string part;  // of the model, as messages name it
  Heads heads;
  int64_t queries, keys;
  ops::AttentionOptions options;
  ops::QkvLayout layout = ops::QkvLayout::kPacked;
  bool biased = false;
  bool has_sinks = false;
};

// One micro-batch on one rank.
struct Workload {
  int64_t sequences = 1;
  int64_t length = 1;
  ItemCounts items = {};
  bool packed = false;  // whether a sequence holds documents that attend separately
  bool with_backward = true;
  bool keeps_expert_outputs = false;  // for the diversity loss

  DType precision = DType::kF32;
  Tiling tiling = kCpuTiling;
  int workers = 1;
  // Whether the library's attention takes it. Every kind of attention in the model is asked about.
  std::function<bool(const AttentionSite&)> is_fused = [](const AttentionSite&) { return false; };
  bool repeatable = true;
  bool ragged = false;  // whether the library takes sequences without padding

  ExecutionOptions options = {};
  GroupShape group = {};
  int64_t context = 1;                 // the ranks that share these sequences
  bool reads_whole_sequences = false;  // whether a loss does, in training
  double load = 1;  // the rank's expert rows, over those of its own tokens' choices
  // Whether to take the routing that needs most at that load, or one that is random.
  bool worst_routing = false;

  // The model fills these in for its modules.
  std::string part = {};                        // an encoder's name
  int64_t items_in_sequence = 1;                // that are each `length` rows long
  int64_t context_items = 0, context_rows = 0;  // that cross-attention sees of each
  double in_flight = 0;                         // see Cost

  bool recomputes_blocks() const {
    return with_backward && options.recompute == ExecutionOptions::Recompute::kBlocks;
  }
  int64_t halves() const { return with_backward && options.halves ? 2 : 1; }
  // Of the larger half, or of all.
  int64_t half_sequences() const { return divide_up(sequences, halves()) * items_in_sequence; }
  double half_tokens() const { return real(divide_up(half_sequences() * length, context)); }
  double tokens() const {
    const int64_t all = sequences * items_in_sequence * length;
    return real(context == 1 ? all
                             : divide_up(all, context) + halves() - 1);  // each half rounds up
  }
  Workload unshared() const {
    Workload whole = *this;
    whole.context = 1;
    return whole;
  }
  double bytes(int64_t values) const { return real(size_of(precision) * values); }
  double if_backward(double value) const { return with_backward ? value : 0; }
  // The other half's rows, which travel while this one computes.
  double other_half_in_flight() const { return halves() > 1 ? half_tokens() * in_flight : 0; }
};

// Of a whole workload. Its bytes are upper bounds, and the ops must keep them so.
struct Cost {
  double flops = 0;           // going forward; backward has twice as many,
  double repeated_flops = 0;  // and these, for what it computes again
  double traffic = 0;         // values that both passes read or write, weights apart

  double saved = 0;                // bytes kept from forward to backward
  double scratch = 0;              // the most bytes beyond those, at any moment
  double transient = 0;            // of those, the bytes that it never holds when it yields
  double saved_if_recomputed = 0;  // bytes kept even if its block is recomputed
  double saved_if_deferred = 0;    // bytes beyond `saved` if its weight gradients wait to the end
  double saved_for_inputs = 0;     // bytes of `saved` that no weight gradient needs, at least
  double tables = 0;               // bytes that layers share
  double in_flight = 0;  // bytes for each token that travel, or wait to, while other work runs
  double turns = 0;      // times that it yields, for each half
  // Bytes of its last module that a forward pass takes only once its partner has freed as many.
  double staggered = 0;
  double cache = 0;  // bytes for each position in generation
  double state = 0;  // bytes for each sequence in generation

  double peak() const { return saved + scratch; }
  // Adds what runs next.
  Cost& then(const Cost& next);
  // For a block of this width under activation checkpointing, if the workload asks for that.
  Cost checkpointed(const Workload& work, int64_t width) const;
};

// Of the attention op alone, without its inputs and output.
Cost self_attention_cost(const Workload& work, const AttentionSite& site);

// The bytes that attention takes for a while, beyond its inputs, outputs and their gradients.
double attention_scratch(const Workload& work, const AttentionSite& site);

}  // namespace moiety
