#include "runtime/optim/offloaded_update.h"

#include <deque>

namespace moiety {
namespace {

constexpr int64_t kPiecesInFlight = 3;  // coming, being updated, and going

// Long enough to fill the link to the host, and a small part of a large expert.
int64_t piece_size(const Optimizer& optimizer, const Parameter& parameter) {
  return optimizer.needs_whole_matrices(parameter) ? element_count(parameter.shape) : 1 << 22;
}

// The copy comes last, if there is one.
std::vector<Tensor*> tensors_of(Update& update) {
  std::vector<Tensor*> tensors{&update.weights, &update.gradients};
  for (Tensor& state : update.state) tensors.push_back(&state);
  if (update.copy.defined()) tensors.push_back(&update.copy);
  return tensors;
}

std::vector<Update> in_pieces(const Optimizer& optimizer, const std::vector<Update>& updates) {
  std::vector<Update> pieces;
  for (const Update& whole : updates) {
    const int64_t size = whole.weights.size();
    const int64_t piece = piece_size(optimizer, *whole.parameter);
    for (int64_t first = 0; first < size; first += piece) {
      for (Tensor* tensor : tensors_of(pieces.emplace_back(whole)))
        *tensor = tensor->elements({first, smaller(first + piece, size)});
    }
  }
  return pieces;
}

struct StagedUpdate {
  Update on_host, on_device = on_host;
  EventPtr copied = nullptr;

  // After the compute that is queued so far.
  void copy(bool to_host) {
    Device& device = on_host.weights.device();
    // The link to the host carries both ways at once, and the communication stream is idle now.
    Stream& stream = to_host ? device.communication() : device.copying();
    stream.wait(device.compute().record());
    const std::vector<Tensor*> from = tensors_of(to_host ? on_device : on_host);
    const std::vector<Tensor*> to = tensors_of(to_host ? on_host : on_device);
    for (size_t index = 0; index < from.size(); ++index) {
      if (from[index] != &on_host.copy)
        stream.copy(to[index]->raw(), from[index]->raw(), from[index]->bytes());
    }
    copied = stream.record();
  }
};

}  // namespace

int64_t offloaded_update_bytes(const Optimizer& optimizer, const Parameter& parameter,
                               int64_t largest, DType precision) {
  const int64_t element = (2 + std::ssize(optimizer.state_of(parameter))) * size_of(DType::kF32) +
                          (precision == DType::kF32 ? 0 : size_of(precision));
  return kPiecesInFlight * element *
         round_up(smaller(largest, piece_size(optimizer, parameter)), Pool::kAlignment);
}

void apply_offloaded(const Optimizer& optimizer, const std::vector<Update>& updates) {
  const std::vector<Update> pieces = in_pieces(optimizer, updates);
  if (pieces.empty()) return;
  Stream& compute = pieces.front().weights.device().compute();
  std::deque<StagedUpdate> in_flight;
  const auto fetch = [&](const Update& piece) {
    StagedUpdate& update = in_flight.emplace_back(StagedUpdate{piece});
    for (Tensor* tensor : tensors_of(update.on_device)) *tensor = tensor->like();
    update.copy(false);
  };
  fetch(pieces.front());
  for (size_t index = 0; index < pieces.size(); ++index) {
    StagedUpdate& current = in_flight.back();
    if (std::ssize(in_flight) == kPiecesInFlight) {
      compute.wait(in_flight.front().copied);
      in_flight.pop_front();
    }
    if (index + 1 < pieces.size()) fetch(pieces[index + 1]);
    compute.wait(current.copied);
    optimizer.apply({current.on_device});
    current.copy(true);
  }
  compute.wait(in_flight.back().copied);
}

}  // namespace moiety
