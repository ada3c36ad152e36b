// Small runs of the public ops, forward and backward, on fixed inputs.
#pragma once

#include <string>
#include <vector>

#include "runtime/core/tensor.h"

namespace moiety {

struct TrialSizes {
  int64_t length;  // of each of two sequences
  int64_t width;
  int64_t head_size;
};

// Multiples of 8, so that bf16 takes the fast paths. A GPU's cross the edges of its tiles.
TrialSizes trial_sizes_for(const Device& device);

// A library may take a second to prepare each shape of attention, so start-up tries only one.
enum class Coverage : uint8_t { kStartUp, kEverything };

struct Answer {
  std::string name;  // such as "experts: the gradient of down"
  std::vector<float> values;
};

// Inputs are the same numbers in either precision.
std::vector<Answer> run_kernel_trials(Device& device, DType precision, const TrialSizes& sizes,
                                      Coverage coverage);

}  // namespace moiety
