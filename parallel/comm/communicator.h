#pragma once

#include <functional>
#include <vector>

#include "parallel/comm/exchange_watch.h"
#include "parallel/comm/world.h"
#include "runtime/core/tensor.h"

namespace moiety {

struct Message {
  int peer;
  std::byte* data;
  int64_t bytes;
};

// The one collective: messages that travel at once. Between two ranks they pair up in order.
struct Exchange {
  const char* name;
  std::vector<Message> sends = {};
  std::vector<Message> receives = {};

  void send(int peer, const Tensor& tensor) { add(sends, peer, tensor); }
  void receive(int peer, const Tensor& tensor) { add(receives, peer, tensor); }

 private:
  // Both sides know the size, so both skip an empty message.
  static void add(std::vector<Message>& list, int peer, const Tensor& tensor) {
    if (tensor.size() > 0) list.push_back({peer, tensor.raw(), tensor.bytes()});
  }
};

struct CommunicationTime {
  double total_s = 0;
  double exposed_s = 0;  // the part that compute waited for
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

  // For use inside `start`.
  void exchange(Exchange messages);

  // Since the last call. Waits for both streams.
  CommunicationTime take_time();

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

  using EventPair = std::pair<EventPtr, EventPtr>;

  const World& world_;
  Device& device_;
  bool overlaps_ = true;
  std::vector<EventPair> communicating_;
  std::vector<EventPair> waiting_;
  ExchangeWatch watch_;
};

}  // namespace moiety
