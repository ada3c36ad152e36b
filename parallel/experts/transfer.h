#pragma once

#include <memory>
#include <vector>

#include "parallel/comm/communicator.h"
#include "runtime/autograd/tape.h"

namespace moiety {

// An all-to-all of rows, as two ops on the tape. The gradient of `wait` starts the reverse
// exchange and the gradient of the constructor waits for it, so whatever hides a transfer going
// forward hides its reverse going backward.
class Transfer {
 public:
  // A source must have no other use than transfers, which between them send each row once.
  // Integer lanes have no gradient.
  struct Lane {
    Var source, target;
  };
  struct Route {
    int peer;
    Range sent, received;
  };

  Transfer(Tape& tape, Communicator& communicator, const char* name, std::vector<Lane> lanes,
           std::vector<Route> routes);

  void wait();

 private:
  struct Reverse;

  Tape& tape_;
  Communicator& communicator_;
  std::vector<Lane> lanes_;
  EventPtr done_;
  std::shared_ptr<Reverse> reverse_;
};

}  // namespace moiety
