#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "parallel/comm/exchange_watch.h"
#include "parallel/comm/mesh.h"
#include "parallel/comm/world.h"
#include "runtime/core/tensor.h"

namespace moiety {

struct PeerMessage {
  int peer;
  std::byte* data;
  int64_t bytes;
};

// Where an exchange runs. All its ranks name the same.
struct Channel {
  Lane lane = Lane::kTokens;
  const ProcessGroup* group = nullptr;  // that has all its peers; null for the whole job
};

// What every collective is made of: messages that travel at once. Between two ranks they pair up in
// order.
struct Exchange {
  // With a pattern, all of the group send each other one message of one size, in the group's order,
  // and what arrives lies end to end. So does what leaves, or else it is all the same message.
  enum class Pattern : uint8_t { kNone, kAllToAll, kAllGather };

  const char* name;
  Channel channel = {};
  Pattern pattern = Pattern::kNone;
  std::vector<PeerMessage> sends = {};
  std::vector<PeerMessage> receives = {};

  void send(int peer, const Tensor& tensor) { add(sends, peer, tensor); }
  void receive(int peer, const Tensor& tensor) { add(receives, peer, tensor); }

 private:
  // Both sides know the size, so both skip an empty message.
  static void add(std::vector<PeerMessage>& list, int peer, const Tensor& tensor) {
    if (tensor.size() > 0) list.push_back({peer, tensor.raw(), tensor.bytes()});
  }
};

struct CommunicationTime {
  double total_s = 0;
  double exposed_s = 0;  // the part that compute waited for
};

class Communicator;

// Times a communicator's exchanges for as long as it lives.
class CommunicationTimer {
 public:
  explicit CommunicationTimer(Communicator& communicator);
  ~CommunicationTimer();
  CommunicationTimer(const CommunicationTimer&) = delete;
  CommunicationTimer& operator=(const CommunicationTimer&) = delete;

  // Waits for all streams.
  CommunicationTime time() const;

 private:
  friend class Communicator;
  using Intervals = std::vector<std::pair<EventPtr, EventPtr>>;

  Communicator& communicator_;
  Intervals communicating_, waiting_;
};

// Moves device memory between ranks, on the device's lanes. Any two ranks must queue the exchanges
// that they share in the same order, on whichever lanes, so that a GPU may also run them in turn.
class Communicator {
 public:
  Communicator(const World& world, Device& device) : world_(world), device_(device) {}
  virtual ~Communicator() = default;

  const World& world() const { return world_; }
  Device& device() const { return device_; }

  // Without overlap, compute waits for all communication as soon as it is started.
  bool overlaps() const { return overlaps_; }
  void set_overlap(bool overlaps) { overlaps_ = overlaps; }

  // Prepares for much traffic in a group, which only makes it faster. All ranks of the job call
  // this together, each with its own group.
  virtual void open(Lane /*lane*/, const ProcessGroup& /*group*/) {}
  // Whether exchanges will run beside the coming pass. That can change its last bits, so it must
  // follow from the step alone.
  virtual void expect_traffic(bool /*expects*/) {}

  // Runs `queue_work`, whose work on the lane then follows `after`, or else all compute queued so
  // far. Its tensors must be held until `wait`.
  EventPtr start(Lane lane, const std::function<void(Stream&)>& queue_work,
                 const EventPtr& after = nullptr);
  EventPtr start(const Exchange& messages);
  // One dispatch at a time may put off its start, until another exchange of activations is due.
  void postpone(std::function<void()> start) { postponed_ = std::move(start); }
  void start_postponed() {
    if (postponed_) std::exchange(postponed_, nullptr)();
  }
  // Later compute follows the event.
  void wait(const EventPtr& done);

  // For use inside `start`, on the same lane.
  void exchange(Exchange messages);

  // Blocks the host until compute and all lanes are idle.
  void synchronize();

 protected:
  // A point in a lane. Another thread asks it.
  using Mark = ExchangeWatch::Mark;

  // Waits for all exchanges. None may follow, and no mark is asked any more.
  void finish_exchanges();

 private:
  struct OfLane {
    int64_t started = 0, waited = 0;
    ExchangeWatch watch;
  };

  OfLane& of(Lane lane) { return lanes_.at(static_cast<size_t>(lane)); }
  void copy_own(Exchange& messages);
  // Whether `post` takes its pattern whole. Otherwise it gets no message to this rank itself.
  virtual bool has_collective(const Exchange& /*messages*/) const { return false; }
  virtual void post(Exchange messages) = 0;
  // Marks the end of what is queued. A link that cannot leave a rank waiting needs no marks.
  virtual Mark mark(const char* /*exchange*/, Channel /*channel*/) {
    return [] { return true; };
  }
  // Whether compute has yet to wait for any Work.
  virtual void note_in_flight(bool /*any*/) {}

  friend class CommunicationTimer;
  friend class Work;

  const World& world_;
  Device& device_;
  bool overlaps_ = true;
  int64_t in_flight_ = 0;
  std::function<void()> postponed_;
  CommunicationTimer* timer_ = nullptr;
  std::array<OfLane, kLanes.size()> lanes_;
};

}  // namespace moiety
