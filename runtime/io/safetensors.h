// The safetensors format: a 64-bit length, that much JSON, and then the tensors' bytes.
#pragma once

#include <map>
#include <string>

#include "runtime/core/tensor.h"
#include "runtime/io/file.h"

namespace moiety {

struct StoredTensor {
  std::string dtype;  // as the format names it: "F32", "BF16", ...
  Shape shape;
  Range bytes = {};  // within the file
};
using StoredTensors = std::map<std::string, StoredTensor>;

// Gives each tensor its place, in order of name, and returns the bytes that come before them.
// With that, any number of processes can write their parts of one file.
std::string lay_out_safetensors(StoredTensors& tensors);

// Refuses, by `name`, contents that are truncated or malformed.
StoredTensors parse_safetensors(std::string_view contents, const std::string& name);

class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path)
      : file_(path), tensors_(parse_safetensors(file_.bytes(), path)) {}

  const StoredTensors& tensors() const { return tensors_; }

  // Copies some elements of an fp32 tensor to `target`, which may be bf16. Refuses a tensor that is
  // missing or has another shape.
  void read_into(const Tensor& target, const std::string& key, const Shape& shape,
                 Range elements) const;

 private:
  MappedFile file_;
  StoredTensors tensors_;
};

}  // namespace moiety
