#pragma once

#include "runtime/autograd/parameter.h"

namespace moiety::ops {

// For a parameter that an op may lack.
inline bool learns(const Parameter* parameter) {
  return parameter != nullptr && parameter->learns();
}

}  // namespace moiety::ops
