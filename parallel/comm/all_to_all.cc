#include "parallel/comm/all_to_all.h"

namespace moiety {

struct AllToAll::Reverse {
  Move move;
  std::vector<std::pair<std::shared_ptr<Gradient>, std::shared_ptr<Gradient>>> gradients;
  std::optional<Work> work;

  void start() {
    TensorPairs tensors;
    for (const auto& [dinput, doutput] : gradients) {
      if (!doutput->sum().defined())
        doutput->add(doutput->take());  // zeros, for rows that went unused
      tensors.emplace_back(doutput->sum(), dinput->rows_to_fill());
    }
    work.emplace(move(tensors));
  }
};

AllToAll::AllToAll(Tape& tape) : tape_(tape), reverse_(std::make_shared<Reverse>()) {
  tape.on_backward([&tape, reverse = reverse_] {
    tape.run_deferred();
    reverse->work.reset();
  });
}

void AllToAll::start(const std::vector<Operand>& operands, const Move& forward, Move backward) {
  TensorPairs tensors;
  for (const auto& [input, output] : operands) {
    tensors.emplace_back(input.value, output.value);
    output.grad->required = input.requires_grad();
    if (input.requires_grad()) reverse_->gradients.emplace_back(input.grad, output.grad);
  }
  work_.emplace(forward(tensors));
  reverse_->move = std::move(backward);
}

void AllToAll::wait() {
  work_.reset();
  std::shared_ptr<Reverse> reverse = std::move(reverse_);
  if (!reverse->gradients.empty()) tape_.on_backward([reverse] { reverse->start(); });
}

void AllToAll::run(Tape& tape, Communicator& communicator, const char* name, Channel channel,
                   const Operand& operand, const std::vector<Split>& splits) {
  const auto move_by = [&](std::vector<Split> own) {
    return [&communicator, name, channel, own = std::move(own)](const TensorPairs& tensors) {
      return Work(communicator, all_to_all(name, channel, tensors, own), tensors_in(tensors));
    };
  };
  AllToAll exchange(tape);
  exchange.start({operand}, move_by(splits), move_by(reversed(splits)));
  tape.yield();
  exchange.wait();
}

}  // namespace moiety
