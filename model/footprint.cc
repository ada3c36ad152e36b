#include "model/footprint.h"

namespace moiety {

int64_t activation_bytes_per_token(const config::Model& model, const ActivationUse& use) {
  const int64_t stored = size_of(use.precision);
  const int64_t fp32 = size_of(DType::kF32);
  const int64_t width = model.width();
  const int64_t k = model.router().top_k();
  const Heads heads = heads_of(model);
  const int64_t qkv_copies = model.attention().qk_norm() == config::Attention::NONE ? 1 : 2;
  const int64_t attention =
      stored * (4 * width + qkv_copies * heads.width() + heads.query_width()) +
      fp32 * heads.queries;

  const int64_t sent_rows = use.keeps_expert_outputs ? k : smaller(k, use.peers);
  const int64_t kept_rows = (use.peers > 1 ? sent_rows : 0) + (use.keeps_expert_outputs ? k : 0);
  const int64_t router =
      fp32 * (3 * int64_t{model.experts().count()} + 5 * k + (stored == fp32 ? 0 : width));
  const int64_t moe = router + stored * (2 * k * model.experts().width() + kept_rows * width +
                                         3 * int64_t{model.experts().shared_width()} + width);
  const int64_t dense = stored * 3 * model.dense().width();
  const int64_t moe_layers = moe_layer_count(model);

  // One layer at a time also holds a row for each choice, its transfers and its gradients.
  const int64_t passing = stored * ((2 * k + 3 * sent_rows + 4) * width + 2 * heads.width() +
                                    k * model.experts().width() + 3 * model.dense().width());
  return model.layers() * attention + moe_layers * moe + (model.layers() - moe_layers) * dense +
         passing;
}

}  // namespace moiety
