#include "runtime/ops/sequences.h"

namespace moiety::ops {

Sequences::Sequences(Device& device, const std::vector<int64_t>& lengths) {
  std::vector<int32_t> first_rows{0};
  std::vector<int32_t> owners;
  for (const int64_t length : lengths) {
    require(length > 0, "a sequence is empty");
    owners.insert(owners.end(), length, static_cast<int32_t>(first_rows.size() - 1));
    first_rows.push_back(static_cast<int32_t>(owners.size()));
  }
  starts = Tensor::from_host(device, first_rows);
  sequence_of = Tensor::from_host(device, owners);
}

}  // namespace moiety::ops
