#pragma once

#include "launcher/memory/memory_use.h"
#include "model/decoder/decoder.h"

namespace moiety {

// A rank's part of the model. Its parameters are declared, but have no memory yet.
struct LocalModel {
  LocalModel(const config::Run& run, Communicator& link, DType precision, const Choices& choices)
      : communicator(link),
        micro_batch(choices.micro_batch),
        group(link, choices.layout, choices.options),
        store(link.device(), precision),
        decoder(run.model(), store, group, run.seed()) {}

  const World& world() const { return communicator.world(); }

  void allocate(bool with_gradients) {
    group.offload().allocate(store.precision(), with_gradients);
    store.allocate(with_gradients);
  }

  Communicator& communicator;
  int64_t micro_batch;
  ExpertGroup group;
  ParameterStore store;
  Decoder decoder;
};

}  // namespace moiety
