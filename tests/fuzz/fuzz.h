#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/base/error.cc"

// Each target defines this. It may refuse the input; any other exception is a fault.
void fuzz(std::string_view input);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const moiety::InputError&) {
    return 0;
  }
  return 0;
}
