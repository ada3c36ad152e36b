#pragma once

#include "launcher/job/allotment.h"
#include "launcher/job/backend.h"

namespace moiety {

// The least that any of the job's ranks has. Also holds the device's pool to `memory.budget_gib`.
// All ranks call these together.
Resources survey_resources(const config::Run& run, const Backend& backend);

// Like `allot`, but refuses a model whose state alone does not fit.
Allotment allot_or_refuse(const config::Run& run, const World& world, const Resources& resources,
                          bool training);

}  // namespace moiety
