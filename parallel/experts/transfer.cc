#include "parallel/experts/transfer.h"

namespace moiety {

// Holds the gradients, and so their memory, until the compute stream has waited for it.
struct Transfer::Reverse {
  const char* name;
  std::vector<Route> routes;
  std::vector<std::pair<std::shared_ptr<Gradient>, std::shared_ptr<Gradient>>> lanes = {};
  EventPtr done = nullptr;

  void start(Communicator& communicator) {
    Exchange exchange{name};
    for (const auto& [dsource, dtarget] : lanes) {
      require(dtarget->sum().defined(), name, ": the rows that arrived were not used");
      for (const Route& route : routes) {
        exchange.send(route.peer, dtarget->sum().slice(route.received));
        exchange.receive(route.peer, dsource->rows_to_fill().slice(route.sent));
      }
    }
    done = communicator.start(exchange);
  }
};

Transfer::Transfer(Tape& tape, Communicator& communicator, const char* name,
                   std::vector<Lane> lanes, std::vector<Route> routes)
    : tape_(tape),
      communicator_(communicator),
      lanes_(std::move(lanes)),
      reverse_(std::make_shared<Reverse>(Reverse{name, std::move(routes)})) {
  Exchange exchange{name};
  for (const auto& [source, target] : lanes_) {
    for (const Route& route : reverse_->routes) {
      exchange.send(route.peer, source.value.slice(route.sent));
      exchange.receive(route.peer, target.value.slice(route.received));
    }
    if (source.value.dtype() != DType::kI32) reverse_->lanes.emplace_back(source.grad, target.grad);
  }
  done_ = communicator.start(exchange);
  tape.record([&tape, &communicator, reverse = reverse_] {
    tape.run_deferred();
    communicator.wait(reverse->done);
  });
}

void Transfer::wait() {
  communicator_.wait(done_);
  lanes_.clear();
  tape_.record([&communicator = communicator_, reverse = std::move(reverse_)] {
    reverse->start(communicator);
  });
}

}  // namespace moiety
