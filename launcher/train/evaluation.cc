#include "launcher/train/evaluation.h"

#include <array>

#include "launcher/train/shares.h"

namespace moiety {

Evaluation evaluate(LocalModel& model, const Dataset& data, int64_t micro_batch) {
  const World& world = model.world();
  const LossTerm language{Tensor::zeros(model.store.device(), DType::kF64, {1})};
  int64_t targets = 0;
  for (const Range samples : micro_batches_of({0, data.samples()}, world, micro_batch)) {
    Batch batch;
    world.together("reading validation data", [&] { batch = data.sequential_batch(samples); });
    Tape tape(false);
    model.decoder.add_losses(tape, batch, language, nullptr);
    targets += batch.target_count();
    // This keeps the next batch from being queued early, and its time out of the next step's.
    model.store.device().compute().synchronize();
    model.communicator.take_time();
  }
  std::array sums{language.total.to_host<double>()[0], static_cast<double>(targets)};
  world.sum(sums, "the sum of the validation loss");
  return {sums[0] / sums[1], static_cast<int64_t>(sums[1])};
}

}  // namespace moiety
