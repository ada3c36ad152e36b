#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/base/grouped_gemm.h"
#include "runtime/core/work.h"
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
  alignas(8) std::array<std::byte, 288> arguments{};

  template <class Kernel>
  MOIETY_SHARED Kernel unpack() const {
    Kernel unpacked;
    memcpy(static_cast<void*>(&unpacked), &arguments, sizeof unpacked);
    return unpacked;
  }
};

// Hears of the intervals on one stream. They nest.
class IntervalListener {
 public:
  virtual ~IntervalListener() = default;
  virtual void open(const char* name) = 0;
  virtual void close() = 0;
  // Of the innermost interval.
  virtual void declared(const DeclaredWork& /*work*/) {}
};

class Executor;

// Names the work that is queued during its life, for timelines and profilers.
class Interval {
 public:
  Interval(Executor& executor, const char* name);
  Interval(Executor& executor, const char* name, const DeclaredWork& work);
  ~Interval();
  Interval(const Interval&) = delete;
  Interval& operator=(const Interval&) = delete;

 private:
  Executor& executor_;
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
    submit(packed);
  }

  // Any size may be 0, but k only when accumulating.
  void gemm(const Gemm& product);

  // With `starts` on the host.
  void grouped_gemm(const GroupedGemm& product);
  // With `starts` on the device, as one launch. See Tiling::grouped_gemm. `table` is scratch space
  // of GroupTable::kBytesPerGroup for each group.
  void grouped_gemm_on_device(const GroupedGemm& product, void* table);
  // The same with no table, where there is Tiling::fused_gemm.
  void fused_grouped_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu = {});

  virtual void fill_bytes(void* target, uint8_t value, int64_t bytes) = 0;

  // Counts and names one launch. Callers of a library or of `fill_bytes` hold one meanwhile.
  [[nodiscard]] Interval launching(const char* name, const DeclaredWork& work = {{.launches = 1}}) {
    launches_ += work.launches;
    return {*this, name, work};
  }
  // Adds to the innermost interval's work.
  void declare(const DeclaredWork& work) {
    for (IntervalListener* listener : listeners_) listener->declared(work);
  }
  int64_t launches() const { return launches_; }

  // Neither may be called inside an Interval.
  void add_listener(IntervalListener& listener) { listeners_.push_back(&listener); }
  void remove_listener(IntervalListener& listener) { std::erase(listeners_, &listener); }

 private:
  friend class Interval;

  void submit(const Launch& launch);
  virtual void run_kernel(const Launch& launch) = 0;
  virtual void run_gemm(const Gemm& product) = 0;
  // None is empty, and none depends on another.
  virtual void run_gemms(const std::vector<Gemm>& products);
  // `whole` gives the types and transposes. By default, the table is read at once by the host.
  virtual void run_group_table(const Gemm& whole, const GroupTable& table);
  virtual void run_fused_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu);

  std::vector<IntervalListener*> listeners_;
  int64_t launches_ = 0;
};

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks the host until the stream has got there.
  virtual void synchronize() const = 0;
  // Never blocks. A back end that cannot tell says no.
  virtual bool known_reached() const { return false; }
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
  std::byte* workspace = nullptr;  // see Stream::sort_workspace_bytes
};

// A queue of work that runs in order, behind the host. Calls return at once unless they say not.
class Stream : public Executor {
 public:
  virtual EventPtr record() = 0;
  // Later work on this stream starts after the event.
  virtual void wait(const EventPtr& event) = 0;
  void synchronize() { host_wait(*record()); }
  // Blocks the host until the event, and counts that.
  void host_wait(const Event& event) {
    ++host_waits_;
    event.synchronize();
  }
  int64_t host_waits() const { return host_waits_; }

  virtual void copy(void* target, const void* source, int64_t bytes) = 0;
  // The host's bytes may be changed as soon as this returns.
  virtual void upload(void* target, const void* host, int64_t bytes) = 0;
  // Blocks until the bytes are there.
  virtual void download(void* host, const void* source, int64_t bytes) = 0;

  virtual void sort(const KeySort& job) = 0;
  virtual int64_t sort_workspace_bytes(const KeySort& /*job*/) const { return 0; }

  // Runs one task for each cost. They may run at once and after this returns, so `task` holds
  // what it needs by value, and no Tensor. The costs only steer the sharing of threads.
  // By default they queue their work on this stream, one after the other.
  virtual void run_tasks(std::vector<int64_t> costs, Task task);
  virtual int workers() const { return 1; }

 private:
  // For a stream whose tasks run on the host: one of them reads the table.
  void run_group_table(const Gemm& whole, const GroupTable& table) override;

  int64_t host_waits_ = 0;
};

}  // namespace moiety
