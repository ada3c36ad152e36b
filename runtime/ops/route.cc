#include "runtime/ops/route.h"

#include <utility>

#include "runtime/kernels/load.h"
#include "runtime/kernels/routing.h"
#include "runtime/kernels/scaling.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/grouping.h"

namespace moiety::ops {
namespace {

// The values plus the bias, with minus infinity outside a token's set and its best groups.
Tensor candidates(const Routing& routing, const Tensor& values, const Tensor& bias,
                  int32_t groups) {
  Tensor result = values.like();
  const Tensor group_scores = values.like({values.rows(), groups});
  values.device().compute().launch(
      values.grid(),
      kernels::Candidates{values.matrix(), result.matrix(), bias.data<float>(), routing.sets(),
                          routing.experts(), groups, routing.options.top_groups,
                          routing.options.groups_by_best, group_scores.data<float>()});
  return result;
}

// Runs the other `steps` around the choice of experts. Sets and groups take two more launches.
void choose(const Routing& routing, const Tensor& bias, const Tensor& choices, const Tensor& counts,
            const Sequences& sequences, kernels::Route steps = {}) {
  const RouteOptions& options = routing.options;
  Stream& stream = choices.device().compute();
  const int32_t groups = options.top_groups < options.groups ? options.groups : 1;
  steps.top_k = {routing.scores.matrix(),
                 bias.data<float>(),
                 nullptr,
                 routing.experts(),
                 options.k,
                 counts.data<int32_t>(),
                 sequences.sequence_of.data<int32_t>()};
  Tensor allowed;
  if (groups > 1 || !options.sets.empty()) {
    if (steps.scores.scores.present())
      stream.launch(routing.scores.grid(),
                    kernels::Route{std::exchange(steps.scores, {}), steps.top_k, {}});
    allowed = candidates(routing, routing.scores, bias, groups);
    steps.top_k.scores = allowed.matrix();
    steps.top_k.bias = nullptr;
  }
  steps.top_k.choices = choices.data<int32_t>();
  stream.launch(routing.scores.grid(), steps);
}

Tensor zero_counts(const Routing& routing, const Sequences& sequences) {
  require(routing.scores.rows() == sequences.sequence_of.size(),
          "routing: the sequences do not fit");
  return Tensor::zeros(routing.scores.device(), DType::kI32,
                       {sequences.count(), routing.experts()});
}

Tensor keys_by_sequence(const Tensor& choices, const Sequences& sequences, int64_t experts) {
  require(choices.rows() == sequences.sequence_of.size(), "routing: the sequences do not fit");
  Tensor keys = choices.like();
  choices.device().compute().launch(
      choices.grid(),
      kernels::KeyBySequence{choices.data<int32_t>(), sequences.sequence_of.data<int32_t>(),
                             keys.data<int32_t>(), static_cast<int32_t>(experts),
                             static_cast<int32_t>(choices.width())});
  return keys;
}

kernels::Capacity capacity_of(const Routing& routing, const Sequences& sequences, double factor,
                              const Sequences::Counts& counts) {
  return {sequences.whole_starts.data<int32_t>(),
          factor,
          routing.sets(),
          static_cast<int32_t>(routing.experts()),
          routing.options.k,
          counts.whole.data<int32_t>(),
          counts.earlier.data<int32_t>()};
}

}  // namespace

kernels::ExpertSets Routing::sets() const {
  kernels::ExpertSets result{options.kinds.data<int32_t>(), {}};
  for (int kind = 0; kind < kernels::ExpertSets::kKinds; ++kind) {
    result.of_kind[kind] = options.sets.empty() ? Range{0, experts()} : options.sets.at(kind);
  }
  return result;
}

Routing route(Tape& tape, const Var& logits, const RouteOptions& options) {
  const int64_t experts = logits.value.width();
  require(logits.value.dtype() == DType::kF32 && 1 <= options.k && options.k <= experts,
          "route: needs fp32 logits for at least k experts");
  Stream& stream = logits.value.device().compute();
  const Tensor scores = logits.value.like();
  const int64_t tokens = scores.rows();
  Routing routing{.options = options,
                  .logits = logits,
                  .scores = scores,
                  .choices = Tensor(scores.device(), DType::kI32, {tokens, options.k}),
                  .gates = Var(scores.like({tokens, options.k})),
                  .counts = {},
                  .to_shares = scores.like({tokens}),
                  .log_sums = scores.like({tokens}),
                  .dshares = std::make_shared<SharesGradient>()};
  if (!options.sets.empty()) routing.logits.value = candidates(routing, logits.value, {}, 1);
  if (options.sequences.starts.defined()) routing.counts = zero_counts(routing, options.sequences);
  const kernels::RouterScores scored{
      routing.logits.value.matrix(),  scores.matrix(), routing.to_shares.data<float>(),
      routing.log_sums.data<float>(), experts,         options.by_sigmoid};
  const kernels::Gates gates{scores.matrix(), routing.choices.data<int32_t>(),
                             routing.gates.value.data<float>(), options.k, options.renormalize};
  choose(routing, options.bias, routing.choices, routing.counts, options.sequences,
         {scored, {}, gates});
  tape.record({logits}, {routing.gates}, [&stream, routing, scored, gates] {
    const Tensor dgates = routing.gates.grad->take();
    const SharesGradient dshares = std::exchange(*routing.dshares, {});
    const Tensor dlogits = routing.scores.like();
    stream.launch(
        dlogits.grid(),
        kernels::RouteBackward{scored, gates, dgates.data<float>(), dshares.by_sequence.matrix(),
                               dshares.sequence_of.data<int32_t>(), dlogits.matrix()});
    routing.logits.grad->add(dlogits);
  });
  return routing;
}

Var scale_gates(Tape& tape, const Routing& routing, const Parameter& scales) {
  const auto apply = [&scales, gates = routing.gates.value, choices = routing.choices](
                         const Tensor& in, const Tensor& parts) {
    Tensor out = in.like();
    in.device().compute().launch(
        in.grid(),
        kernels::ScaleGates{in.data<float>(), choices.data<int32_t>(), fp32_values(&scales),
                            out.data<float>(), in.width(), gates.data<float>(), parts.matrix()});
    return out;
  };
  Var out(apply(routing.gates.value, {}));
  tape.record({routing.gates, scales}, {out},
              [apply, &scales, dgates = routing.gates.grad, dout = out.grad] {
                const Tensor dy = dout->take();
                const Tensor parts =
                    scales.requires_grad()
                        ? Tensor::zeros(dy.device(), DType::kF32, {dy.rows(), scales.size()})
                        : Tensor();
                dgates->add(apply(dy, parts));
                if (parts.defined()) add_column_sums(scales.grad(), parts);
              });
  return out;
}

Tensor unbiased_counts(const Routing& routing, const Sequences& sequences) {
  const RouteOptions& options = routing.options;
  const bool counted =
      routing.counts.defined() && options.sequences.starts.raw() == sequences.starts.raw();
  if (counted && !options.bias.defined()) return routing.counts;
  Tensor counts = zero_counts(routing, sequences);
  choose(routing, {}, routing.choices.like(), counts, sequences);
  return counts;
}

Tensor apply_capacity(const Routing& routing, const Sequences& sequences, double factor) {
  if (factor == 0) return routing.choices;
  const Tensor keys = keys_by_sequence(routing.choices, sequences, routing.experts());
  const Grouping groups = group_by(keys, larger(1, sequences.count()) * routing.experts());
  const Sequences::Counts across = sequences.counted(routing.counts);
  Tensor kept = keys.like();
  keys.device().compute().launch(
      {keys.size()}, kernels::DropOverCapacity{
                         routing.choices.data<int32_t>(), keys.data<int32_t>(),
                         groups.position.data<int32_t>(), groups.starts.data<int32_t>(),
                         kept.data<int32_t>(), capacity_of(routing, sequences, factor, across)});
  return kept;
}

void tally_load(const Routing& routing, const Tensor& counts, const Sequences& sequences,
                double factor, const Tensor& chosen, const Tensor& computed) {
  const Sequences::Counts across = factor == 0 ? Sequences::Counts() : sequences.counted(counts);
  counts.device().compute().launch(
      {routing.experts()},
      kernels::TallyLoad{counts.data<int32_t>(), chosen.data<double>(), computed.data<double>(),
                         capacity_of(routing, sequences, factor, across), sequences.count()});
}

}  // namespace moiety::ops
