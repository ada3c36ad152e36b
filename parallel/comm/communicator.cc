#include "parallel/comm/communicator.h"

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
  const char* name = messages.name;
  const WatchedWait watched(name, world_.timeout_s());  // CUDA and NCCL may block the host too
  Mark began = mark(name);
  post(std::move(messages));
  watch_.add(name, world_.timeout_s(), std::move(began), mark(name));
}

void Communicator::finish_exchanges() {
  device_.communication().synchronize();
  watch_.stop();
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
