#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/core/matrix.h"
#include "runtime/kernels/list.h"

namespace moiety {

// The teams of one launch.
struct Grid {
  int64_t rows = 0;             // one team for each
  int64_t width = 1;            // about how many columns a team covers, which sets its size
  DType storage = DType::kF32;  // the type behind `team.row`
};

// A kernel with its type erased, so that it can cross to a back end compiled apart.
struct Launch {
  size_t kernel = 0;  // its index in kernels::List
  Grid grid;
  alignas(8) std::array<std::byte, 256> arguments{};

  template <class Kernel>
  MOIETY_SHARED Kernel unpack() const {
    Kernel unpacked;
    memcpy(static_cast<void*>(&unpacked), &arguments, sizeof unpacked);
    return unpacked;
  }
};

// Something that does arithmetic in order: a stream, or one CPU thread inside a task.
class Executor {
 public:
  virtual ~Executor() = default;

  template <class Kernel>
  void launch(const Grid& grid, const Kernel& kernel) {
    static_assert(std::is_trivially_copyable_v<Kernel>);
    static_assert(sizeof(Kernel) <= sizeof(Launch::arguments));
    if (grid.rows == 0) return;
    Launch packed{kernels::index_of<Kernel>(kernels::List{}), grid};
    memcpy(packed.arguments.data(), &kernel, sizeof kernel);
    run_kernel(packed);
  }

  // Any size may be 0, but k only when accumulating.
  void gemm(const Gemm& product);

  virtual void fill_bytes(void* target, uint8_t value, int64_t bytes) = 0;

 private:
  virtual void run_kernel(const Launch& launch) = 0;
  virtual void run_gemm(const Gemm& product) = 0;
};

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks the host until the stream has got there.
  virtual void synchronize() const = 0;
  // Both events must have been reached.
  virtual double seconds_since(const Event& earlier) const = 0;
};
using EventPtr = std::shared_ptr<Event>;

// One of several independent pieces of work. `worker` picks its scratch space.
using Task = std::function<void(Executor& executor, int64_t index, int worker)>;

// A stable sort of indices 0..count-1 by keys in [0, groups), with keys of -1 last.
struct KeySort {
  const int32_t* keys;
  int32_t* sorted_keys;
  int32_t* order;
  int64_t count;
  int32_t groups;
};

// A queue of work that runs in order, behind the host. Calls return at once unless they say not.
class Stream : public Executor {
 public:
  virtual EventPtr record() = 0;
  // Later work on this stream starts after the event.
  virtual void wait(const EventPtr& event) = 0;
  void synchronize() { record()->synchronize(); }

  virtual void copy(void* target, const void* source, int64_t bytes) = 0;
  // The host's bytes may be changed as soon as this returns.
  virtual void upload(void* target, const void* host, int64_t bytes) = 0;
  // Blocks until the bytes are there.
  virtual void download(void* host, const void* source, int64_t bytes) = 0;

  virtual void sort(const KeySort& job) = 0;

  // Runs one task for each cost. They may run at once and after this returns, so `task` holds
  // what it needs by value, and no Tensor. The costs only steer the sharing of threads.
  virtual void run_tasks(std::vector<int64_t> costs, Task task) = 0;
  virtual int workers() const = 0;
};

}  // namespace moiety
