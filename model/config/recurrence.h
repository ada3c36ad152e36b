#pragma once

#include "model/config/architecture.pb.h"

namespace moiety {

// Fills in `model.recurrence`, and refuses an impossible one. Attention is resolved.
void resolve_recurrence(config::Model& model);

bool is_recurrent(const config::Model& model, int layer);

}  // namespace moiety
