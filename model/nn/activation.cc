#include "model/nn/activation.h"

namespace moiety {

ops::Activation declare_curve(config::Activation activation, int64_t kinds,
                              const Declarer& declare) {
  if (activation == config::GELU) return kGelu;
  if (activation == config::MISH) return {{.gelu = 0, .mish = 1, .swish = 0, .beta = 1}};
  const float beta = activation == config::QUICK_GELU ? 1.702F : 1.0F;
  ops::Activation curve{{.gelu = 0, .mish = 0, .swish = 1, .beta = beta}};
  if (activation == config::SWISH || activation == config::MIXED) {
    curve.beta = &declare.ones("beta", 1);
  }
  if (activation == config::MIXED) {
    curve.logits = &declare.zeros("mixture", kinds * kernels::kActivations);
  }
  return curve;
}

}  // namespace moiety
