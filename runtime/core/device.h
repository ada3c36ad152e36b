#pragma once

#include <set>
#include <string>

#include "runtime/core/pool.h"
#include "runtime/core/stream.h"

namespace moiety {

// How ops cut their work for a back end. The op's code is the same for every choice.
struct Tiling {
  // Whether each expert and each attention head is a task of its own, to stay in one core's
  // cache, or all share one task, to fill a GPU with few launches.
  bool small_tasks;
  int64_t expert_rows;        // rows taken through an expert's GEMMs at once
  int64_t attention_queries;  // queries whose scores exist at once
  int64_t logits;             // elements of the output head that exist at once, unless planned
  // A block of queries meets its keys in runs that give about this many scores.
  int64_t attention_scores = INT64_MAX;
  // Whether bf16 GEMMs are so much faster that several of them beat one in fp32.
  bool tensor_cores = false;
  // Whether bf16 GEMMs give the terms of a sum one scale, so that a large one costs the others
  // bits.
  bool shared_scales = false;
  // Whether one launch multiplies for all experts, with their sizes on the device. It takes bf16
  // with widths that are multiples of 8.
  bool grouped_gemm = false;
  // Whether that launch also gathers rows, adds to its result and applies SwiGLU.
  bool fused_gemm = false;
};

inline constexpr Tiling kCpuTiling{.small_tasks = true,
                                   .expert_rows = 768,
                                   .attention_queries = 64,
                                   .logits = 1 << 21,
                                   .attention_scores = 192 * 512};
inline constexpr Tiling kGpuTiling{.small_tasks = false,
                                   .expert_rows = 1 << 17,
                                   .attention_queries = 512,
                                   .logits = 5 << 27,
                                   .tensor_cores = true};

// Running totals of what makes a GPU wait for its host.
struct Counters {
  int64_t launches = 0;  // kernels, GEMMs and other library calls; on the CPU, also sets of tasks
  int64_t host_waits = 0;
  int64_t system_allocations = 0;

  Counters operator-(const Counters& earlier) const {
    return {launches - earlier.launches, host_waits - earlier.host_waits,
            system_allocations - earlier.system_allocations};
  }
};

// Communication has a stream for each of these, so that none waits behind another's transfers.
enum class Lane : uint8_t {
  kTokens,    // dispatch and combine, and whatever names no lane
  kHost,      // the relay's hop within a host, and context parallelism
  kWeights,   // reduce-scatter and all-gather
  kPipeline,  // between stages
};
inline constexpr std::array kLanes{Lane::kTokens, Lane::kHost, Lane::kWeights, Lane::kPipeline};

class FusedAttention;

class Device;

// Segments of host memory for a device's streams to use.
class HostMemory final : public MemorySource {
 public:
  // Null when there is no room.
  using Obtain = std::shared_ptr<void> (*)(int64_t bytes);
  static std::shared_ptr<void> pageable(int64_t bytes);

  HostMemory(Device& device, Obtain obtain) : device_(device), obtain_(obtain) {}

  std::byte* reserve(int64_t bytes) override;
  void unreserve(std::byte* segment, int64_t bytes) override;

 private:
  Device& device_;
  Obtain obtain_;
  std::map<void*, std::shared_ptr<void>> segments_;
};

// A back end: memory and streams. It must outlive its tensors.
class Device : protected MemorySource {
 public:
  virtual std::string description() const = 0;
  virtual int64_t memory_bytes() const = 0;
  // What the pool could still take, given all else that is on the device now.
  virtual int64_t free_bytes() const = 0;
  virtual const Tiling& tiling() const = 0;
  virtual Stream& compute() = 0;
  virtual Stream& communication() = 0;  // the first lane
  virtual Stream& lane(Lane /*which*/) { return communication(); }
  // For copies to and from `host_pool`, beside compute and communication.
  virtual Stream& copying() { return communication(); }
  // Null if the back end has none.
  virtual FusedAttention* fused_attention() { return nullptr; }

  // Lets the calling thread queue work, while no other does.
  virtual void bind_thread() {}
  // Reads memory whose writes the host has waited for. Unlike a stream's download, it waits for no
  // queued work, and one other thread may call it beside the device's own.
  virtual void download_settled(void* host, const void* source, int64_t bytes) {
    memcpy(host, source, bytes);
  }

  // Stream::run_tasks on the compute stream, under a name. Large tasks just queue their work.
  void run_tasks(const char* name, std::vector<int64_t> costs, Task task);
  Counters counters();
  std::set<Stream*> streams();

  // Memory is ordered by the compute stream. Work on another stream must start after a point in
  // the compute stream, and its tensors must be held until the compute stream has waited for it.
  virtual std::byte* allocate(int64_t bytes) { return pool_.allocate(bytes); }
  virtual void release(std::byte* start, int64_t /*bytes*/) { pool_.release(start); }

  Pool& pool() { return pool_; }
  // Host memory that kernels and Stream::copy can address, ordered in the same way.
  virtual Pool& host_pool() { return host_pool_; }

 protected:
  explicit Device(HostMemory::Obtain obtain = HostMemory::pageable) : host_memory_(*this, obtain) {}

 private:
  Pool pool_{*this};
  HostMemory host_memory_;
  Pool host_pool_{host_memory_};
};

}  // namespace moiety
