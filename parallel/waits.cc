#include "parallel/waits.h"

#include <mutex>
#include <vector>

namespace moiety {
namespace {

std::mutex watched_mutex;
std::vector<const WatchedWait*> watched_waits;

}  // namespace

WatchedWait::WatchedWait(Probe probe) : probe_(std::move(probe)) {
  const std::lock_guard lock(watched_mutex);
  watched_waits.push_back(this);
}

WatchedWait::~WatchedWait() {
  const std::lock_guard lock(watched_mutex);
  std::erase(watched_waits, this);
}

std::optional<Wait> WatchedWait::longest() {
  const std::lock_guard lock(watched_mutex);
  std::optional<Wait> longest;
  for (const WatchedWait* watched : watched_waits) {
    const std::optional<Wait> wait = watched->probe_();
    if (wait && (!longest || wait->since < longest->since)) longest = wait;
  }
  return longest;
}

}  // namespace moiety
