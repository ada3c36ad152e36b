#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// `count` views of consecutive rows, whose sizes are those of Range::part.
std::vector<Var> split_rows(Tape& tape, const Var& x, int64_t count);

// The parts, one below the other. There is at least one.
Var join_rows(Tape& tape, const std::vector<Var>& parts);

}  // namespace moiety::ops
