#include "parallel/communicator.h"

#include <algorithm>
#include <utility>

namespace moiety {

EventPtr Communicator::start(const std::function<void(Stream&)>& queue_work) {
  Stream& stream = device_.communication();
  stream.wait(device_.compute().record());
  EventPtr began = stream.record();
  queue_work(stream);
  EventPtr done = stream.record();
  communicating_.emplace_back(std::move(began), done);
  if (!overlaps_) wait(done);
  return done;
}

EventPtr Communicator::start(const Exchange& messages) {
  return start([&](Stream&) { exchange(messages); });
}

void Communicator::wait(const EventPtr& done) {
  Stream& stream = device_.compute();
  const Interval named(stream, "waiting for communication");
  EventPtr began = stream.record();
  stream.wait(done);
  waiting_.emplace_back(std::move(began), stream.record());
}

void Communicator::exchange(Exchange messages) {
  const Interval named(device_.communication(), messages.name);
  const auto take_own = [&](std::vector<Message>& list) {
    const auto own = std::ranges::stable_partition(
        list, [&](const Message& message) { return message.peer != world_.rank(); });
    std::vector<Message> taken(own.begin(), own.end());
    list.erase(own.begin(), own.end());
    return taken;
  };
  const std::vector<Message> sources = take_own(messages.sends);
  const std::vector<Message> targets = take_own(messages.receives);
  require(std::ranges::equal(sources, targets, {}, &Message::bytes, &Message::bytes), messages.name,
          ": a rank's messages to itself do not pair up");
  for (size_t i = 0; i < sources.size(); ++i) {
    device_.communication().copy(targets[i].data, sources[i].data, sources[i].bytes);
  }
  if (messages.sends.empty() && messages.receives.empty()) return;
  Posted posted{{messages.name, world_.timeout_s()}, mark(messages.name), nullptr};
  {
    const WatchedWait watched(messages.name, world_.timeout_s());  // NCCL may block the host too
    post(std::move(messages));
  }
  posted.ended = mark(posted.wait.what);
  const std::lock_guard lock(posted_mutex_);
  posted_.push_back(std::move(posted));
}

std::optional<Wait> Communicator::current_exchange() {
  const std::lock_guard lock(posted_mutex_);
  while (!posted_.empty() && posted_.front().ended()) posted_.pop_front();
  if (posted_.empty() || !posted_.front().began()) return std::nullopt;
  Posted& current = posted_.front();
  if (!std::exchange(current.seen_running, true)) {
    current.wait.since = std::chrono::steady_clock::now();
  }
  return current.wait;
}

void Communicator::finish_exchanges() {
  device_.communication().synchronize();
  const std::lock_guard lock(posted_mutex_);
  posted_.clear();
}

CommunicationTime Communicator::take_time() {
  const auto total = [](const std::vector<EventPair>& intervals) {
    if (!intervals.empty()) intervals.back().second->synchronize();
    double seconds = 0;
    for (const auto& [began, ended] : intervals) seconds += ended->seconds_since(*began);
    return seconds;
  };
  const double communicating = total(std::exchange(communicating_, {}));
  // A wait also covers the moment that a stream takes to wake.
  return {communicating, std::min(communicating, total(std::exchange(waiting_, {})))};
}

}  // namespace moiety
