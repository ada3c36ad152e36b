#include "runtime/autograd/recompute.h"

namespace moiety {

std::vector<Var> recomputed(Tape& tape, const std::vector<Var>& inputs, const Section& section) {
  if (!tape.recording()) return section(tape, inputs, false);
  Tape forgetful = Tape::passing_uses_to(tape);
  std::vector<Var> outputs;
  std::vector<std::shared_ptr<Gradient>> doutputs;
  for (const Var& output : section(forgetful, inputs, false)) {
    doutputs.push_back(outputs.emplace_back(output.value).grad);
  }
  tape.record([&tape, inputs, section, doutputs] {
    tape.run_deferred();
    Tape again;
    again.set_deferring(tape.defers());
    size_t index = 0;
    for (const Var& output : section(again, inputs, true)) {
      output.grad->add(doutputs[index++]->take());
    }
    again.backward();
  });
  return outputs;
}

}  // namespace moiety
