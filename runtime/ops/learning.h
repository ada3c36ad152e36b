#pragma once

#include "runtime/autograd/parameter.h"

namespace moiety::ops {

// For a parameter that an op may lack.
inline bool requires_grad(const Parameter* parameter) {
  return parameter != nullptr && parameter->requires_grad();
}

}  // namespace moiety::ops
