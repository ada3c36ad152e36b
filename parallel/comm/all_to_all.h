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
  // Starts to take each input to its output.
  using Move = std::function<Work(const TensorPairs&)>;

  // One that is started later, if at all.
  explicit AllToAll(Tape& tape);
  void start(const std::vector<Operand>& operands, const Move& forward, Move backward);
  void wait();

  // All at once, in one hop. It yields meanwhile.
  static void run(Tape& tape, Communicator& communicator, const char* name, Channel channel,
                  const Operand& operand, const std::vector<Split>& splits);

 private:
  struct Reverse;

  Tape& tape_;
  std::optional<Work> work_;
  std::shared_ptr<Reverse> reverse_;
};

}  // namespace moiety
