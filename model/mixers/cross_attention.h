#pragma once

#include "model/nn/norm.h"

namespace moiety {

// Rows attend to features of their own width. Nothing here has a bias or knows a position, so a
// row with no features gets zeros.
class CrossAttention {
 public:
  CrossAttention(int64_t width, const Heads& heads, double temperature, const Declarer& declare);

  Var keys_and_values(Tape& tape, const Var& features) const;
  // `observer` may be null.
  Var forward(Tape& tape, const Var& x, const Var& kv, const std::vector<Span>& spans,
              Observer* observer) const;

 private:
  std::string site_;
  Heads heads_;
  float temperature_;
  const Parameter& query_;
  const Parameter& key_value_;
  const Parameter& output_;
};

// Gated fusion in one block: h + gate · CrossAttention(norm(h), features).
class GatedCrossAttention {
 public:
  GatedCrossAttention(const config::Model& model, int layer, const Declarer& declare);

  void forward(const Pass& pass, ops::Residual& residual) const;

 private:
  Var keys_and_values(const Pass& pass) const;

  int layer_;
  Norm norm_;
  CrossAttention attention_;
  const Parameter& gate_;
};

}  // namespace moiety
