#include "runtime/io/safetensors_header.cc"
#include "tests/fuzz/fuzz.h"

namespace {

void check_tensors_lie_inside(std::string_view file) {
  for (const auto& [key, tensor] : moiety::parse_safetensors(file, "input")) {
    moiety::require(
        tensor.bytes.begin >= 8 && tensor.bytes.size() >= 0 && tensor.bytes.end <= std::ssize(file),
        key, " lies outside the file");
  }
}

}  // namespace

// An input that starts like JSON is a header, and is given the right length and some data.
void fuzz(std::string_view input) {
  if (!input.starts_with('{')) {
    check_tensors_lie_inside(input);
    return;
  }
  const uint64_t length = input.size();
  check_tensors_lie_inside(std::string(reinterpret_cast<const char*>(&length), sizeof length) +
                           std::string(input) + std::string(64, '\0'));
}
