// The safetensors format: a 64-bit length, that much JSON, and then the tensors' bytes.
#pragma once

#include <map>
#include <string>

#include "runtime/core/tensor.h"

namespace moiety {

struct StoredTensor {
  std::string dtype;  // as the format names it: "F32", "BF16", ...
  Shape shape;
  Range bytes = {};  // within the file
};
using StoredTensors = std::map<std::string, StoredTensor>;

// Gives each tensor its place, by type and name, and returns the bytes that come before them.
// With that, any number of processes can write their parts of one file.
std::string lay_out_safetensors(StoredTensors& tensors);

// Refuses, by `name`, contents that are truncated or malformed.
StoredTensors parse_safetensors(std::string_view contents, const std::string& name);

}  // namespace moiety
