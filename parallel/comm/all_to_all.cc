#include "parallel/comm/all_to_all.h"

namespace moiety {

struct AllToAll::Reverse {
  Communicator& communicator;
  const char* name;
  std::vector<Split> splits;
  std::vector<std::pair<std::shared_ptr<Gradient>, std::shared_ptr<Gradient>>> gradients = {};
  std::optional<Work> work = {};

  void start() {
    std::vector<std::pair<Tensor, Tensor>> tensors;
    for (const auto& [dinput, doutput] : gradients) {
      require(doutput->sum().defined(), name, ": the rows that arrived were not used");
      tensors.emplace_back(doutput->sum(), dinput->rows_to_fill());
    }
    for (Split& split : splits) std::swap(split.sent, split.received);
    work.emplace(all_to_all(communicator, name, tensors, splits));
  }
};

AllToAll::AllToAll(Tape& tape, Communicator& communicator, const char* name,
                   const std::vector<Operand>& operands, std::vector<Split> splits)
    : tape_(tape),
      reverse_(std::make_shared<Reverse>(Reverse{communicator, name, std::move(splits)})) {
  std::vector<std::pair<Tensor, Tensor>> tensors;
  for (const auto& [input, output] : operands) {
    tensors.emplace_back(input.value, output.value);
    output.grad->required = input.requires_grad();
    if (input.requires_grad()) reverse_->gradients.emplace_back(input.grad, output.grad);
  }
  work_.emplace(all_to_all(communicator, name, tensors, reverse_->splits));
  tape.on_backward([&tape, reverse = reverse_] {
    tape.run_deferred();
    reverse->work.reset();
  });
}

void AllToAll::wait() {
  work_.reset();
  std::shared_ptr<Reverse> reverse = std::move(reverse_);
  if (!reverse->gradients.empty()) tape_.on_backward([reverse] { reverse->start(); });
}

}  // namespace moiety
