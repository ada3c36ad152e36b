#pragma once

#include "runtime/base/error.h"

namespace moiety::standin {

inline constexpr int kFindingStatus = 70;

[[noreturn]] void end_with_finding(const std::string& text);

// Prints what would have gone wrong on a GPU, and ends the process as a sanitizer does.
template <class... Parts>
[[noreturn]] void report(const Parts&... parts) {
  end_with_finding(concat(parts...));
}

// State that kernels register with before `main`, and that the GPU's thread uses after it.
template <class State>
State& never_destroyed() {
  static State& state = *new State;
  return state;
}

}  // namespace moiety::standin
