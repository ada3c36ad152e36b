#pragma once

#include "launcher/job/local_model.h"

namespace moiety {

// Adds the symmetric contrastive loss over all of a step's pairs to the term, and its gradient to
// the parameters'. A first pass finds every embedding, and a second takes each micro-batch back
// from its embeddings' gradients, so memory holds one micro-batch. All ranks call this together,
// and at least one has a pair.
void add_contrastive_loss(LocalModel& model, const std::vector<Batch>& micro_batches,
                          const LossTerm& term);

}  // namespace moiety
