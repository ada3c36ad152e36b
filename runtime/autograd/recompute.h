#pragma once

#include "runtime/autograd/tape.h"

namespace moiety {

// Some ops. `again` says that this is their second run, which must add nothing to any statistic.
using Section = std::function<std::vector<Var>(Tape&, const std::vector<Var>& inputs, bool again)>;

// Runs the section and keeps only its inputs. Backward runs it again, so it must hold what it
// needs by value, and give the same bits.
std::vector<Var> recomputed(Tape& tape, const std::vector<Var>& inputs, const Section& section);

}  // namespace moiety
