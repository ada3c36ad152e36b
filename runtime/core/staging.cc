#include "runtime/core/staging.h"

namespace moiety {

void Staging::upload(void* target, const void* host, int64_t bytes) {
  const int64_t slab_bytes = std::ssize(memory_) / kSlabs;
  for (int64_t done = 0; done < bytes;) {
    if (used_ >= slab_bytes) {
      emptied_[slab_] = stream_.record();
      slab_ = (slab_ + 1) % kSlabs;
      used_ = 0;
      if (emptied_[slab_] && !emptied_[slab_]->known_reached()) stream_.host_wait(*emptied_[slab_]);
    }
    const int64_t piece = smaller(bytes - done, slab_bytes - used_);
    std::byte* staged = &memory_[slab_ * slab_bytes + used_];
    memcpy(staged, static_cast<const std::byte*>(host) + done, piece);
    stream_.copy(static_cast<std::byte*>(target) + done, staged, piece);
    used_ += round_up(piece, 16);
    done += piece;
  }
}

}  // namespace moiety
