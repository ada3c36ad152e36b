#include "runtime/optim/host_update.h"

#include <array>
#include <deque>

namespace moiety {
namespace {

constexpr std::array kUpdatedTensors{&AdamWTensors::weights, &AdamWTensors::gradients,
                                     &AdamWTensors::means, &AdamWTensors::variances,
                                     &AdamWTensors::copy};

struct StagedUpdate {
  const AdamWTensors& home;
  AdamWTensors staged = {};
  EventPtr copied = nullptr;

  // After the compute that is queued so far.
  void copy(bool homeward) {
    Device& device = home.weights.device();
    // The link to the host carries both ways at once, and the other stream is idle now.
    Stream& stream = homeward ? device.communication() : device.copying();
    stream.wait(device.compute().record());
    for (const auto member : kUpdatedTensors) {
      const Tensor& from = (homeward ? staged : home).*member;
      const Tensor& to = (homeward ? home : staged).*member;
      if (homeward || member != &AdamWTensors::copy) {
        stream.copy(to.raw(), from.raw(), from.bytes());
      }
    }
    copied = stream.record();
  }
};

}  // namespace

void adamw_update_from_host(const std::vector<AdamWUpdate>& sets) {
  if (sets.empty()) return;
  Stream& compute = sets.front().tensors.weights.device().compute();
  std::deque<StagedUpdate> under_way;
  const auto fetch = [&](const AdamWTensors& home) {
    StagedUpdate& update = under_way.emplace_back(home);
    for (const auto member : kUpdatedTensors) {
      if ((home.*member).defined()) update.staged.*member = (home.*member).like();
    }
    update.copy(false);
  };
  fetch(sets.front().tensors);
  for (size_t index = 0; index < sets.size(); ++index) {
    StagedUpdate& current = under_way.back();
    if (index + 1 < sets.size()) fetch(sets[index + 1].tensors);
    compute.wait(current.copied);
    if (index >= 2) {
      compute.wait(under_way.front().copied);
      under_way.pop_front();
    }
    adamw_update(current.staged, sets[index].step);
    current.copy(true);
  }
  compute.wait(under_way.back().copied);
}

}  // namespace moiety
