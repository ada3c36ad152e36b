// Whether a device's kernels give the right numbers.
#pragma once

#include "launcher/doctor/kernel_trials.h"
#include "parallel/comm/world.h"

namespace moiety {

// Runs the trials on `device`, and on the host in fp32 with matrix products as plain loops.
// Returns one line for each answer that differs by more than rounding explains.
std::vector<std::string> wrong_answers(Device& device, const std::vector<DType>& precisions,
                                       Coverage coverage);

// The start-up test. All ranks call this together, and all fail if any has a wrong answer.
void require_right_answers(const World& world, Device& device, DType precision);

}  // namespace moiety
