// The search over parallel layouts.
#pragma once

#include "launcher/plan/prediction.h"

namespace moiety {

// The run with the settings that give this layout.
config::Run with_layout(config::Run run, const ExpertLayout& layout);
// Those settings, as a user would type them.
std::string settings_of(const ExpertLayout& layout);
// Such as "4 pipeline stages, sharded weights". Empty if there is none of the three.
std::string other_axes_as_text(const Axes& axes);

// What `train` does with the settings of `parallel` that are open. It keeps the plain layout if the
// run then fits with all its experts on the device, unless GPUs on several hosts are predicted to
// be much faster in another. Otherwise it takes the fastest. The choice follows from the arguments
// alone. `gpu` is null on the CPU.
config::Run with_chosen_layout(const config::Run& run, const config::Hardware* gpu,
                               const Resources& ranks, Purpose purpose);

// One prediction for each useful `parallel.expert`, and for the best few layouts that also use a
// pipeline, context parallelism or sharded weights. Those that fit come first, the fastest first.
std::vector<Prediction> rank_layouts(config::Run run, const config::Hardware& hardware, int ranks,
                                     ItemCounts items = {});

// The least power of two on which some layout fits with no offloading, if there is one up to
// 16,384.
std::optional<int> fewest_ranks(config::Run run, const config::Hardware& hardware,
                                ItemCounts items);

}  // namespace moiety
