#include "tests/standin/core/tally.h"

#include <utility>

#include "runtime/base/portable.h"
#include "tests/standin/core/findings.h"

namespace moiety::standin {

void Tally::note_memory(int64_t on_device, int64_t pinned) {
  device_bytes = larger(device_bytes, on_device);
  pinned_bytes = larger(pinned_bytes, pinned);
}

void Tally::note_launch() {
  ++since_update.launches;
  launched_since_wait = true;
}

void Tally::note_host_wait() {
  if (std::exchange(launched_since_wait, false)) ++since_update.host_waits;
}

void Tally::note_update() { step = std::exchange(since_update, {}); }

std::string Tally::json() const {
  return concat(R"({"device_bytes": )", device_bytes, R"(, "pinned_bytes": )", pinned_bytes,
                R"(, "launches": )", step.launches, R"(, "host_waits": )", step.host_waits,
                R"(, "nccl_groups": )", step.nccl_groups, R"(, "nccl_calls": )", step.nccl_calls,
                "}");
}

Tally& tally() { return never_destroyed<Tally>(); }

}  // namespace moiety::standin
