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
  if (timer_ != nullptr) timer_->communicating_.emplace_back(std::move(began), done);
  ++started_;
  if (!overlaps_) wait_once(done, started_);
  return done;
}

EventPtr Communicator::start(const Exchange& messages) {
  return start([&](Stream&) { exchange(messages); });
}

void Communicator::wait(const EventPtr& done) {
  Stream& stream = device_.compute();
  const Interval named(stream, "waiting for communication");
  if (timer_ == nullptr) return stream.wait(done);
  EventPtr began = stream.record();
  stream.wait(done);
  timer_->waiting_.emplace_back(std::move(began), stream.record());
}

void Communicator::exchange(Exchange messages) {
  const Interval named(device_.communication(), messages.name);
  const auto take_own = [&](std::vector<PeerMessage>& list) {
    const auto own = std::ranges::stable_partition(
        list, [&](const PeerMessage& message) { return message.peer != world_.rank(); });
    std::vector<PeerMessage> taken(own.begin(), own.end());
    list.erase(own.begin(), own.end());
    return taken;
  };
  const std::vector<PeerMessage> sources = take_own(messages.sends);
  const std::vector<PeerMessage> targets = take_own(messages.receives);
  require(std::ranges::equal(sources, targets, {}, &PeerMessage::bytes, &PeerMessage::bytes),
          messages.name, ": a rank's messages to itself do not pair up");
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

void Communicator::synchronize() {
  device_.communication().synchronize();
  device_.compute().synchronize();
}

CommunicationTimer::CommunicationTimer(Communicator& communicator) : communicator_(communicator) {
  communicator.timer_ = this;
}
CommunicationTimer::~CommunicationTimer() { communicator_.timer_ = nullptr; }

CommunicationTime CommunicationTimer::time() const {
  const auto total = [](const Intervals& intervals) {
    if (!intervals.empty()) intervals.back().second->synchronize();
    double seconds = 0;
    for (const auto& [began, ended] : intervals) seconds += ended->seconds_since(*began);
    return seconds;
  };
  const double communicating = total(communicating_);
  // A wait also covers the moment that a stream takes to wake.
  return {communicating, std::min(communicating, total(waiting_))};
}

}  // namespace moiety
