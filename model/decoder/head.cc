#include "model/decoder/head.h"

#include "model/blocks/spec.h"

namespace moiety {
namespace {

constexpr int64_t kLogitRowsAtOnce = 128;

const Parameter* declare_language(const config::Model& model, const Parameter& embedding,
                                  const Scope& scope) {
  if (!model.heads().language()) return nullptr;
  return model.tie_embeddings() ? &embedding
                                : &scope.matrix("head", model.vocabulary(), model.width());
}

}  // namespace

Head::Head(const config::Model& model, const Parameter& embedding, const Scope& scope)
    : unit_(scope.unit()),
      width_(model.width()),
      logit_scale_(1 / model.logit_divisor()),
      logit_cap_(static_cast<float>(model.logit_cap())),
      norm_(decoder_norm(model), "final_norm", scope),
      language_(declare_language(model, embedding, scope)),
      tasks_(model, scope.within("heads")) {}

const Parameter& Head::language_weight() const {
  if (language_ == nullptr) refuse("the model predicts no tokens: model.heads.language is false");
  return *language_;
}

Tensor Head::logits(const Tensor& states, const std::vector<int32_t>& rows) const {
  Tape tape(false);
  const Var chosen(ops::take_rows(states, Tensor::from_host(states.device(), rows)));
  Tensor found = ops::fp32_outputs(language_inputs(tape, chosen).value, language_weight());
  ops::cap_logits(found.device().compute(), found.grid(), found.matrix(), logit_cap_);
  return found;
}

std::vector<int32_t> Head::likeliest_tokens(const Tensor& states,
                                            std::span<const int32_t> rows) const {
  std::vector<int32_t> tokens;
  while (tokens.size() < rows.size()) {
    const auto some = rows.subspan(
        tokens.size(), smaller(kLogitRowsAtOnce, std::ssize(rows) - std::ssize(tokens)));
    const Tensor scores = logits(states, {some.begin(), some.end()});
    const std::vector<float> values = scores.to_host<float>();
    for (auto row = values.begin(); row != values.end(); row += scores.width()) {
      tokens.push_back(static_cast<int32_t>(std::max_element(row, row + scores.width()) - row));
    }
  }
  return tokens;
}

Cost Head::cost(const Workload& work) const {
  const int64_t words = language_ == nullptr ? 1 : language_->shape[0];
  const double rows =
      std::min(work.half_tokens(),
               real(ops::logit_rows_at_once(work.tiling, words, work.options.logit_rows)));
  const double for_accuracy =
      work.with_backward
          ? 0
          : kWord * std::min(real(kLogitRowsAtOnce), work.half_tokens()) * real(words);
  const double copies = work.with_backward && logit_cap_ > 0 ? 2 : 1;  // the second has slopes
  // The rows that have targets, their gradient, and both again if they are scaled.
  const double states = work.tokens() * work.bytes(width_) * (logit_scale_ == 1 ? 2 : 4);
  // Traffic: logits are written, read and overwritten by their gradient, which two GEMMs read.
  return {
      .flops = language_ == nullptr ? 0 : 2 * work.tokens() * real(words * width_),
      .traffic = work.tokens() * 5 * real(words),
      .scratch = std::max(rows * (copies * work.bytes(padded_width(words, work.tiling)) + kWord),
                          for_accuracy) +
                 states + work.other_half_in_flight()};
}

}  // namespace moiety
