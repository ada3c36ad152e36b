#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "parallel/comm/exchange_watch.h"
#include "parallel/comm/world.h"
#include "runtime/core/tensor.h"

namespace moiety {

struct PeerMessage {
  int peer;
  std::byte* data;
  int64_t bytes;
};

// What every collective is made of: messages that travel at once. Between two ranks they pair up in
// order.
struct Exchange {
  const char* name;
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

  // Waits for both streams.
  CommunicationTime time() const;

 private:
  friend class Communicator;
  using Intervals = std::vector<std::pair<EventPtr, EventPtr>>;

  Communicator& communicator_;
  Intervals communicating_, waiting_;
};

// Moves device memory between ranks, on the device's communication stream. Any two ranks must
// queue the exchanges that they share in the same order.
class Communicator {
 public:
  Communicator(const World& world, Device& device) : world_(world), device_(device) {}
  virtual ~Communicator() = default;

  const World& world() const { return world_; }
  Device& device() const { return device_; }

  // Without overlap, compute waits for all communication as soon as it is started.
  bool overlaps() const { return overlaps_; }
  void set_overlap(bool overlaps) { overlaps_ = overlaps; }

  // Runs `queue_work`, whose work on the communication stream then follows all compute queued so
  // far. Its tensors must be held until `wait`.
  EventPtr start(const std::function<void(Stream&)>& queue_work);
  EventPtr start(const Exchange& messages);
  // Later compute follows the event.
  void wait(const EventPtr& done);
  // The same for the end of the `number`th start, unless compute has waited for a later one.
  void wait_once(const EventPtr& done, int64_t number) {
    if (number > std::exchange(waited_, larger(waited_, number))) wait(done);
  }
  int64_t started() const { return started_; }

  // For use inside `start`.
  void exchange(Exchange messages);

  // Blocks the host until both streams are idle.
  void synchronize();

 protected:
  // A point in the communication stream. Another thread asks it.
  using Mark = ExchangeWatch::Mark;

  // Waits for all exchanges. None may follow, and no mark is asked any more.
  void finish_exchanges();

 private:
  // No message is to this rank itself.
  virtual void post(Exchange messages) = 0;
  // Marks the end of what is queued. A link that cannot leave a rank waiting needs no marks.
  virtual Mark mark(const char* /*exchange*/) {
    return [] { return true; };
  }

  friend class CommunicationTimer;

  const World& world_;
  Device& device_;
  bool overlaps_ = true;
  int64_t started_ = 0, waited_ = 0;
  CommunicationTimer* timer_ = nullptr;
  ExchangeWatch watch_;
};

}  // namespace moiety
