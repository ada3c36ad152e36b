// What `gpu.fp8` needs of a job, and the memory that it takes.
#pragma once

#include "launcher/memory/memory_use.h"
#include "launcher/memory/paths.h"

namespace moiety {

// Refuses a training run that asks for FP8 and would get none.
void check_fp8(const config::Run& run, const Resources& ranks);

// Which matrices take FP8, for a run that asks for it.
Path fp8_path(const config::Run& run);

// In bytes, on a rank. These are the copies of weights that it keeps, and what one op rounds.
double fp8_copies(const ParameterStore& store, const Choices& choices);
double fp8_scratch(const ParameterStore& store, const config::Model& model, const Workload& work,
                   const Choices& choices);

}  // namespace moiety
