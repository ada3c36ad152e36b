#include "parallel/comm/communicator.h"

#include <algorithm>
#include <utility>

namespace moiety {

EventPtr Communicator::start(Lane lane, const std::function<void(Stream&)>& queue_work,
                             const EventPtr& after) {
  if (lane == Lane::kTokens || lane == Lane::kHost) start_postponed();
  Stream& stream = device_.lane(lane);
  stream.wait(after ? after : device_.compute().record());
  EventPtr began = stream.record();
  queue_work(stream);
  EventPtr done = stream.record();
  if (timer_ != nullptr) timer_->communicating_.emplace_back(std::move(began), done);
  ++of(lane).started;
  if (!overlaps_) {
    of(lane).waited = of(lane).started;
    wait(done);
  }
  return done;
}

EventPtr Communicator::start(const Exchange& messages) {
  return start(messages.channel.lane, [&](Stream&) { exchange(messages); });
}

void Communicator::wait(const EventPtr& done) {
  Stream& stream = device_.compute();
  const Interval named(stream, "waiting for communication");
  if (timer_ == nullptr) return stream.wait(done);
  EventPtr began = stream.record();
  stream.wait(done);
  timer_->waiting_.emplace_back(std::move(began), stream.record());
}

void Communicator::copy_own(Exchange& messages) {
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
    if (targets[i].data != sources[i].data)
      device_.lane(messages.channel.lane).copy(targets[i].data, sources[i].data, sources[i].bytes);
  }
}

void Communicator::exchange(Exchange messages) {
  const Channel channel = messages.channel;
  const Interval named(device_.lane(channel.lane), messages.name);
  if (!has_collective(messages)) copy_own(messages);
  if (messages.sends.empty() && messages.receives.empty()) return;
  const char* name = messages.name;
  const WatchedWait watched(name, world_.timeout_s());  // CUDA and NCCL may block the host too
  Mark began = mark(name, channel);
  post(std::move(messages));
  of(channel.lane).watch.add(name, world_.timeout_s(), std::move(began), mark(name, channel));
}

void Communicator::finish_exchanges() {
  for (const Lane lane : kLanes) device_.lane(lane).synchronize();
  for (OfLane& lane : lanes_) lane.watch.stop();
}

void Communicator::synchronize() {
  for (const Lane lane : kLanes) {
    if (of(lane).started > 0) device_.lane(lane).synchronize();
  }
  device_.compute().synchronize();
}

CommunicationTimer::CommunicationTimer(Communicator& communicator) : communicator_(communicator) {
  communicator.timer_ = this;
}
CommunicationTimer::~CommunicationTimer() { communicator_.timer_ = nullptr; }

CommunicationTime CommunicationTimer::time() const {
  const auto total = [](const Intervals& intervals) {
    double seconds = 0;
    for (const auto& [began, ended] : intervals) {
      ended->synchronize();
      seconds += ended->seconds_since(*began);
    }
    return seconds;
  };
  const double communicating = total(communicating_);
  // A wait also covers the moment that a stream takes to wake.
  return {communicating, std::min(communicating, total(waiting_))};
}

}  // namespace moiety
