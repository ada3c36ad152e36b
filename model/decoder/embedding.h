#pragma once

#include "model/media/tower.h"

namespace moiety {

// Turns a batch into what the first block reads.
class Inputs {
 public:
  Inputs(const config::Model& model, const ParameterStore* store, const Declarer& declare);

  const Parameter& embedding() const { return embedding_; }
  const Tower& tower(Modality modality) const;

  // The features of every item of the batch, in its order.
  Features features(const MediaPass& pass, const Batch& batch) const;
  // The residual stream. It also fills in what the pass knows of modalities, media and dropout.
  // `documents` are the stretches of rows that attend to each other or, with a cache, the rows fed
  // to each of its sequences. `seed` is for dropout, and absent outside training.
  Var forward(Pass& pass, const Batch& batch, const std::vector<Range>& documents,
              std::optional<uint64_t> seed, bool recomputes) const;

 private:
  bool is_gated(const MediaItem& item) const;
  Var embed(Tape& tape, const std::vector<int32_t>& tokens) const;
  Var interleave(Tape& tape, const Batch& batch, const Features& media) const;
  void describe_rows(Pass& pass, const Batch& batch) const;
  MediaContext context_of(const Pass& pass, const Batch& batch, const Features& media,
                          const std::vector<Range>& documents) const;

  const config::Model& model_;
  const ParameterStore* store_;  // null if the parameters are only being listed
  const Parameter& embedding_;
  std::deque<Tower> towers_;
};

}  // namespace moiety
