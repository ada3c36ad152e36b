#pragma once

#include "launcher/hf/weight_files.h"
#include "model/hf/encoder.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

// The weights of a resolved model's pretrained encoders, if it has any. It refuses a tensor that is
// missing or of another shape. The files' other tensors, such as a classifier, are left alone.
class EncoderWeights {
 public:
  explicit EncoderWeights(const config::Model& model);

  // False if the slice is not one of theirs.
  bool fill(const Slice& slice) const;

 private:
  struct Source {
    HfEncoderTensor tensor;
    const SafetensorsFile* file = nullptr;  // null for zeros
    Shape stored = {};

    void check_shape() const;
    void read_into(const Tensor& target, Range elements) const;
  };

  void add(const MediaShape& shape);

  std::deque<WeightFiles> files_;
  std::map<std::string, std::vector<Source>> sources_;  // by our name
};

}  // namespace moiety
