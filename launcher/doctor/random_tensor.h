#pragma once

#include <string>

#include "runtime/autograd/parameter.h"

namespace moiety {

// Normal values that depend on `name` alone, and so are the same on every device.
inline Tensor random_tensor(Device& device, DType dtype, const Shape& shape,
                            const std::string& name, float deviation = 1) {
  const Parameter source{{name, shape, deviation}};
  Tensor values(device, dtype, shape);
  initialize({&source, -1, {0, values.size()}, values.elements({0, values.size()})}, 0);
  return values;
}

}  // namespace moiety
