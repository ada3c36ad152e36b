#include "runtime/core/device.h"

namespace moiety {

void Device::run_tasks(const char* name, std::vector<int64_t> costs, Task task) {
  Stream& stream = compute();
  if (tiling().small_tasks) {
    const Interval named = stream.launching(name);
    stream.run_tasks(std::move(costs), std::move(task));
  } else {
    const Interval named(stream, name);
    stream.Stream::run_tasks(std::move(costs), std::move(task));
  }
}

Counters Device::counters() {
  return {compute().launches() + communication().launches(),
          compute().host_waits() + communication().host_waits(), pool_.segments_taken()};
}

}  // namespace moiety
