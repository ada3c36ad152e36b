// Which earlier accesses a GPU guarantees to be over by now. That depends on events and barriers
// alone, so a race is found whichever way the stand-in happens to run it.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace moiety::standin {

inline constexpr int kMostStreams = 64;
inline constexpr int kMostThreads = 1024;
inline constexpr int kWarpSize = 32;

// The stand-in's time, which goes up at each op, block and barrier.
using Tick = uint64_t;

// A vector clock: for each stream, the tick up to which its work is known to be over.
struct Clock {
  std::array<Tick, kMostStreams> ticks{};

  void join(const Clock& other);
  bool covers(const Clock& other) const;
};

// When an access was made, and by whom.
struct Stamp {
  Tick tick : 46 = 0;
  uint64_t stream : 6 = 0;
  uint64_t thread : 10 = 0;
  uint64_t atomic : 1 = 0;
  uint64_t undefined : 1 = 0;  // for a write: it left no value
};

// The op that is running. Only the GPU's thread uses it.
class Execution {
 public:
  void begin_op(int stream, const Clock& known, const std::string& name);
  // The blocks of one op are in no order. Nor are the parts of a library's call.
  void begin_block();
  void pass_block_barrier() { block_barrier_ = advance(); }
  void pass_warp_barrier(int warp, uint32_t lanes);
  void set_thread(int thread) { thread_ = thread; }
  // NVIDIA's kernels are trusted within themselves, where they order accesses by other means.
  void trust_threads() { trusts_threads_ = true; }
  bool trusts_threads() const { return trusts_threads_; }

  Stamp now() const { return {.tick = tick_, .stream = stream_, .thread = thread_}; }
  bool in_this_op(Stamp earlier) const { return earlier.tick >= op_start_; }
  bool follows(const Clock& earlier) const { return known_->covers(earlier); }
  [[gnu::always_inline]] bool follows(Stamp earlier) const {
    if (!in_this_op(earlier)) return earlier.tick <= known_->ticks[earlier.stream];
    if (trusts_threads_) return true;
    if (earlier.tick < block_start_) return false;
    if (earlier.thread == thread_ || earlier.tick < block_barrier_) return true;
    const WarpBarrier& passed = warp_barriers_[thread_];
    return earlier.tick < passed.tick && earlier.thread / kWarpSize == thread_ / kWarpSize &&
           (passed.lanes >> earlier.thread % kWarpSize & 1U) != 0;
  }

  // Names the op that made the access, and its stream.
  static std::string describe(Stamp stamp);

 private:
  struct WarpBarrier {
    Tick tick;
    uint32_t lanes;
  };

  Tick advance() { return ++tick_; }

  Tick tick_ = 0;
  uint32_t stream_ = 0;
  uint32_t thread_ = 0;
  const Clock* known_ = nullptr;
  Tick op_start_ = 0;
  Tick block_start_ = 0;
  Tick block_barrier_ = 0;
  bool trusts_threads_ = false;
  std::array<WarpBarrier, kMostThreads> warp_barriers_{};  // the last that each thread passed
};

inline Execution execution;

}  // namespace moiety::standin
