#pragma once

#include "model/media/windows.h"
#include "model/nn/linear.h"

namespace moiety {

// One layer of the stem of an encoder.
struct StemLayer {
  Window window;
  int64_t inputs, outputs;  // channels
  bool normed = false, activated = false;
};

// From items to one row of the encoder's width for each patch.
class Stem {
 public:
  Stem(const MediaShape& shape, const Scope& scope);

  Features forward(Tape& tape, const ParameterStore& store, const MediaItems& items) const;
  Cost cost(const Workload& work) const;

 private:
  struct Convolution {
    StemLayer layer;
    Linear linear;
    const Parameter* norm = nullptr;
    const Parameter* norm_bias = nullptr;
  };

  MediaShape shape_;
  std::vector<Convolution> convolutions_;
};

}  // namespace moiety
