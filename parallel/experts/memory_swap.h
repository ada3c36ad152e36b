#pragma once

#include <vector>

#include "runtime/core/tensor.h"

namespace moiety {

// Moves tensors between the device and the host, in turns. The device then never holds more than at
// the start or the end, and the host at most two tensors more.
class MemorySwap {
 public:
  // Does nothing for one that is there already or undefined.
  void send(Tensor& tensor, Memory memory) {
    if (tensor.defined() && tensor.memory() != memory)
      (memory == Memory::kHost ? leaving_ : arriving_).push_back(&tensor);
  }

  void finish() {
    int64_t room = 0;
    auto next = leaving_.begin();
    const auto leave = [&] {
      room += (*next)->bytes();
      **next = (*next)->moved_to(Memory::kHost);
      ++next;
    };
    for (Tensor* tensor : arriving_) {
      while (room < tensor->bytes() && next != leaving_.end()) leave();
      room -= tensor->bytes();
      *tensor = tensor->moved_to(Memory::kDevice);
    }
    while (next != leaving_.end()) leave();
  }

 private:
  std::vector<Tensor*> leaving_, arriving_;
};

}  // namespace moiety
