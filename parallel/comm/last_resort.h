#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

namespace moiety {

// A thread that ends this process when a wait outlasts all that the watchdog could have done about
// it, as when MPI itself hangs. It calls neither MPI nor CUDA. The launcher then ends the others.
class LastResort {
 public:
  // `rank` names this one, for the message.
  explicit LastResort(std::string rank);
  ~LastResort();
  LastResort(const LastResort&) = delete;
  LastResort& operator=(const LastResort&) = delete;

 private:
  void watch();

  std::string rank_;
  std::mutex mutex_;
  std::condition_variable closed_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace moiety
