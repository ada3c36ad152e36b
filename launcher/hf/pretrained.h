#pragma once

#include <optional>
#include <set>

#include "launcher/hf/weight_files.h"
#include "model/hf/tensors.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

// The weights in `model.pretrained`, matched with those of a resolved model. It refuses a tensor
// that is missing, unexpected or of another shape, whichever rank would hold it.
class PretrainedWeights {
 public:
  explicit PretrainedWeights(const config::Model& model);

  // Reads only what the slice needs. `seed` fixes the noise and the weights that upcycling adds.
  void fill(const Slice& slice, uint64_t seed);

 private:
  // A part of one of our weights, and where it is stored.
  struct Source {
    HfTensor tensor;
    const SafetensorsFile* file;
    HfTensor::Fused stored;
  };

  bool is_added_by_upcycling(const HfTensor& tensor) const;
  std::optional<Source> find(const HfTensor& tensor) const;
  void match(const HfTensor& tensor);
  void check_tied_head();
  void refuse_unexpected() const;
  double root_mean_square(const Source& source);
  void read_with_noise(const Source& source, const Slice& part, int64_t first, uint64_t seed);

  config::Model model_;
  config::Model stored_model_;
  WeightFiles files_;
  std::map<std::string, std::vector<Source>> sources_;  // by our key
  std::set<std::string> used_;
  std::map<std::string, double> root_mean_squares_;
};

}  // namespace moiety
