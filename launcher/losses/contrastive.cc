#include "launcher/losses/contrastive.h"

#include <cmath>

#include "launcher/losses/pairs.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

// This rank's share of the loss, and its gradients.
struct ContrastiveShare {
  double loss = 0;
  double log_scale_gradient = 0;
  std::array<Tensor, 2> gradients;  // of each side of its pairs; undefined if it has none
};

// A score enters two softmaxes: its media's over the texts, and its text's over the media.
ContrastiveShare contrastive_share(const PairScores& pairs, const World& world, double weight) {
  const int64_t count = pairs.all().size();
  const Range own = pairs.own();
  const double mean = 0.5 / static_cast<double>(count);
  std::array<std::vector<float>, 2> scores;
  std::array<std::vector<double>, 2> normalizers;
  for (const int side : {0, 1}) {
    scores[side] = pairs.scores(side, own);
    for (int64_t row = 0; row < own.size(); ++row) {
      normalizers[side].push_back(log_sum_exp(std::span(scores[side]).subspan(row * count, count)));
    }
    normalizers[side] = from_all_ranks(world, normalizers[side]);
  }
  ContrastiveShare share;
  for (int side = 0; side < 2 && own.size() > 0; ++side) {
    auto score = scores[side].begin();
    for (int64_t pair = own.begin; pair < own.end; ++pair) {
      share.loss += mean * (normalizers[side][pair] - score[pair]);
      for (int64_t other = 0; other < count; ++other, ++score) {
        const double slope =
            weight * mean *
            (std::exp(*score - normalizers[side][pair]) +
             std::exp(*score - normalizers[1 - side][other]) - (other == pair ? 2 : 0));
        if (side == 0) share.log_scale_gradient += slope * *score;
        *score = static_cast<float>(slope * pairs.scale());
      }
    }
    share.gradients[side] = pairs.mix_of_others(side, scores[side]);
  }
  // At the cap, the scale may only fall.
  if (pairs.scale_is_capped()) {
    std::array total{share.log_scale_gradient};
    world.sum(total, "the gradient of the contrastive temperature");
    if (total[0] < 0) share.log_scale_gradient = 0;
  }
  return share;
}

Tensor fp32_scalar(Device& device, double value) {
  return Tensor::from_host(device, std::vector{static_cast<float>(value)});
}

}  // namespace

void add_contrastive_loss(LocalModel& model, const std::vector<Batch>& micro_batches,
                          const LossTerm& term) {
  Pairs own;
  for (const Batch& batch : micro_batches) own.add(model, batch);
  const PairScores pairs(model, own);
  const ContrastiveShare share = contrastive_share(pairs, model.world(), term.gradient_scale());

  Device& device = model.store.device();
  ops::add_sum_to_total(term.total, fp32_scalar(device, share.loss), term.scale);
  if (const Parameter& scale = model.decoder.contrastive_scale(); scale.requires_grad()) {
    ops::add_into(scale.grad, scale.grad, fp32_scalar(device, share.log_scale_gradient));
  }
  Range rows;
  for (const Batch& batch : micro_batches) {
    Tape tape;
    const auto embedded = model.decoder.embed_pairs(tape, batch);
    rows = {rows.end, rows.end + embedded.media.value.rows()};
    if (rows.size() > 0) {
      embedded.media.grad->add(share.gradients[0].slice(rows));
      embedded.text.grad->add(share.gradients[1].slice(rows));
    }
    tape.backward();
    model.group.offload().finish();
  }
}

}  // namespace moiety
