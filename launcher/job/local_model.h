#pragma once

#include "launcher/config/config.pb.h"
#include "model/decoder.h"

namespace moiety {

// A rank's part of the model. Its parameters are declared, but have no memory yet.
struct LocalModel {
  LocalModel(const config::Run& run, Communicator& link, DType precision)
      : communicator(link),
        group(
            link,
            Placement(link.world().size(), run.model().experts().count(), run.parallel().expert()),
            run.parallel().overlap() ? run.parallel().chunks() : 1),
        store(link.device(), precision),
        decoder(run.model(), store, group) {}

  const World& world() const { return communicator.world(); }

  Communicator& communicator;
  ExpertGroup group;
  ParameterStore store;
  Decoder decoder;
};

}  // namespace moiety
