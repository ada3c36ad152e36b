// Which experts a token may choose from.
#pragma once

#include <vector>

#include "model/config/architecture.h"

namespace moiety {

// Refuses reserved experts and groups of experts that leave a token too few, or some unused.
void check_expert_sets(const config::Model& model);

// The experts of each modality in turn. Empty if none are reserved.
std::vector<Range> experts_by_modality(const config::Model& model);

// The sets inside which load is balanced. They hold each expert once.
std::vector<Range> expert_sets(const config::Model& model);

// The real experts, and after them the identity experts.
int router_outputs(const config::Model& model);
// The real ones, on average.
double experts_per_token(const config::Model& model);

}  // namespace moiety
