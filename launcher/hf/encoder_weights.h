#pragma once

#include "launcher/hf/weight_files.h"
#include "model/hf/encoder.h"

namespace moiety {

// The weights of a resolved model's pretrained encoders, if it has any. It refuses a tensor that is
// missing or of another shape. The files' other tensors, such as a classifier, are left alone.
class EncoderWeights {
 public:
  explicit EncoderWeights(const config::Model& model);

  // False if the slice is not one of theirs.
  bool fill(const Slice& slice) const;

 private:
  std::deque<WeightFiles> files_;
};

}  // namespace moiety
