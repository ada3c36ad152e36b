#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "parallel/comm/world.h"

namespace moiety {

// Saves the last finished step when a kill may be a second away, which is too soon to finish the
// step under way. Forward, backward and evaluation only read what a checkpoint holds, so another
// thread can write one beside them.
class UrgentStop {
 public:
  // If `is_urgent` holds on all ranks, `save` runs on a thread of each, once, and the ranks are
  // then all inside the same call of `interrupts`. All ranks construct and destroy this together.
  UrgentStop(const World& world, std::function<bool()> is_urgent, std::function<void()> save);
  ~UrgentStop();

  // Runs `work`, which must leave alone all that `save` uses. Returns whether `save` ran meanwhile,
  // and throws what that threw.
  bool interrupts(const std::function<void()>& work);
  // For `work`, at points that all ranks pass and at which no collective is under way. After an
  // interruption, all ranks leave `work` at the same one.
  void pass_exit();

 private:
  enum class Phase : uint8_t { kWatching, kVoting, kSaving, kSaved };
  struct Abandoned {};

  void watch();
  bool wins_vote();
  bool close_work();

  MPI_Comm ranks_;
  std::function<bool()> is_urgent_;
  std::function<void()> save_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::kWatching;
  int64_t works_ = 0;  // calls of `interrupts` so far
  bool working_ = false;
  int64_t exits_ = 0;        // passed so far
  int64_t agreed_exit_ = 0;  // the first that no rank had passed at the vote
  bool closing_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace moiety
