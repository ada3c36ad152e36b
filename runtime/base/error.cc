#include "runtime/base/error.h"

#include <execinfo.h>
#include <array>
#include <span>

#include "absl/debugging/symbolize.h"

namespace moiety {

void Requirement::broken(const std::string& message) const {
  std::string text = concat("internal fault at ", file, ":", line, ": ", message);
  std::array<void*, 24> frames{};
  for (void* frame : std::span(frames).first(backtrace(frames.data(), frames.size()))) {
    // A return address may lie past the end of a function that never returns.
    std::array<char, 256> name{};
    if (absl::Symbolize(static_cast<char*>(frame) - 1, name.data(), name.size()))
      text += concat("\n  in ", name.data());
  }
  throw std::logic_error(text);
}

}  // namespace moiety
