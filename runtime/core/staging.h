#pragma once

#include <span>

#include "runtime/core/stream.h"

namespace moiety {

// A ring of host memory that a stream's uploads pass through. A GPU copies from pinned memory
// without the host; from any other, CUDA may hold the host until the stream has caught up.
class Staging {
 public:
  // `stream.copy` must be able to read `memory`.
  Staging(Stream& stream, std::span<std::byte> memory) : stream_(stream), memory_(memory) {}

  // The host waits only if the whole ring is still on its way.
  void upload(void* target, const void* host, int64_t bytes);

 private:
  static constexpr int64_t kSlabs = 4;

  Stream& stream_;
  std::span<std::byte> memory_;
  std::array<EventPtr, kSlabs> emptied_;
  int64_t slab_ = 0;
  int64_t used_ = 0;  // of that slab
};

}  // namespace moiety
