#include "runtime/ops/router_losses.h"

#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/router_losses.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {

void router_losses(Tape& tape, const Routing& routing, const Sequences& sequences,
                   const RouterLossTerms& terms, const PooledBalance& pooled) {
  const Tensor& scores = routing.scores;
  Stream& stream = scores.device().compute();
  const int64_t experts = routing.experts();
  // The z term needs one more column; the rest keeps rows aligned.
  const Tensor shares =
      Tensor::zeros(scores.device(), DType::kF32, {scores.rows(), round_up(experts + 1, 8)});
  const kernels::RouterShares forward{routing.logits.value.matrix(), scores.matrix(),
                                      shares.matrix(), experts};
  stream.launch(scores.grid(), forward);

  const Tensor sums = segment_sums(shares, sequences.starts);
  const Tensor counts = count_choices(unbiased_choices(routing), sequences, experts);
  const Tensor losses = sums.like({sequences.count(), 3});
  const Tensor dshares = sums.like();
  stream.launch({sequences.count(), experts},
                kernels::BalanceLosses{
                    sums.matrix(), losses.matrix(), dshares.matrix(), counts.data<int32_t>(),
                    sequences.starts.data<int32_t>(), routing.sets(), experts, routing.options.k,
                    terms.balance.gradient_scale(), terms.importance.gradient_scale(),
                    terms.z.gradient_scale()});
  int64_t column = 0;
  for (const LossTerm* term : {&terms.balance, &terms.importance, &terms.z}) {
    term->add_column(tape, losses.matrix().from(0, column++), losses.rows());
  }
  if (pooled.counts.defined() && !tape.recomputing()) {
    tally_load(routing, counts, sequences, 0, pooled.counts,
               Tensor::zeros(scores.device(), DType::kF64, pooled.counts.shape()));
    add_to_totals(pooled.shares, sums.matrix(), sums.rows(), 1);
  }

  tape.record(
      {routing.logits}, {},
      [&stream, routing, forward, shares, dshares, dpooled = pooled.gradient,
       owners = sequences.sequence_of] {
        if (dpooled.defined()) {
          stream.launch(dshares.grid(), kernels::AddBias{dshares.matrix(), dpooled.data<float>(),
                                                         routing.experts()});
        }
        const Tensor dlogits = routing.scores.like();
        stream.launch(dlogits.grid(), kernels::RouterLossesBackward{
                                          forward, dshares.matrix(), dlogits.matrix(),
                                          owners.data<int32_t>(), routing.options.by_sigmoid});
        routing.logits.grad->add(dlogits);
      });
}

}  // namespace moiety::ops
