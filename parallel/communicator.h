#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "parallel/waits.h"
#include "parallel/world.h"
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
  // Says whether the communication stream has passed a point. Any thread may ask.
  using Mark = std::function<bool()>;

  // Waits for all exchanges. The watchdog then has no marks left to ask.
  void finish_exchanges();

 private:
  // No message is to this rank itself.
  virtual void post(Exchange messages) = 0;
  // Marks the end of what is queued. A link that cannot leave a rank waiting needs no marks.
  virtual Mark mark(const char* /*exchange*/) {
    return [] { return true; };
  }

  // The exchange that the stream has begun and not finished.
  std::optional<Wait> current_exchange();

  using EventPair = std::pair<EventPtr, EventPtr>;
  struct Posted {
    Wait wait;
    Mark began, ended;
    bool seen_running = false;
  };

  const World& world_;
  Device& device_;
  bool overlaps_ = true;
  std::vector<EventPair> communicating_;
  std::vector<EventPair> waiting_;
  std::mutex posted_mutex_;
  std::deque<Posted> posted_;
  WatchedWait watched_{[this] { return current_exchange(); }};
};

}  // namespace moiety
