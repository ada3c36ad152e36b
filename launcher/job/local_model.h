#pragma once

#include "launcher/job/allotment.h"
#include "model/decoder.h"

namespace moiety {

// A rank's part of the model. Its parameters are declared, but have no memory yet.
struct LocalModel {
  LocalModel(const config::Run& run, Communicator& link, DType precision,
             const Allotment& allotment)
      : communicator(link),
        micro_batch(allotment.micro_batch),
        group(link, allotment.layout, allotment.tactics),
        store(link.device(), precision),
        decoder(run.model(), store, group, run.seed()) {}

  const World& world() const { return communicator.world(); }

  void allocate(bool with_gradients) {
    group.residency().allocate(store.precision(), with_gradients);
    store.allocate(with_gradients);
  }

  Communicator& communicator;
  int64_t micro_batch;
  ExpertGroup group;
  ParameterStore store;
  Decoder decoder;
};

}  // namespace moiety
