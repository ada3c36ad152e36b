#pragma once

#include <optional>

#include "parallel/comm/collectives.h"
#include "runtime/autograd/tape.h"

namespace moiety {

// An all-to-all of rows with a gradient, as two ops on the tape. The gradient of `wait` starts the
// reverse all-to-all and the gradient of the constructor waits for it, so whatever hides one going
// forward hides its reverse going backward.
class AllToAll {
 public:
  // An input has no other use than all-to-alls, which between them send each of its rows once.
  struct Operand {
    Var input, output;
  };

  AllToAll(Tape& tape, Communicator& communicator, const char* name,
           const std::vector<Operand>& operands, std::vector<Split> splits);
  void wait();

 private:
  struct Reverse;

  Tape& tape_;
  std::optional<Work> work_;
  std::shared_ptr<Reverse> reverse_;
};

}  // namespace moiety
