#pragma once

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
  int64_t logits;             // elements of the output head that exist at once
};

inline constexpr Tiling kCpuTiling{
    .small_tasks = true, .expert_rows = 768, .attention_queries = 64, .logits = 1 << 21};
inline constexpr Tiling kGpuTiling{
    .small_tasks = false, .expert_rows = 1 << 17, .attention_queries = 512, .logits = 1 << 29};

// A back end: memory and two streams. It must outlive its tensors.
class Device : protected MemorySource {
 public:
  virtual std::string description() const = 0;
  virtual int64_t memory_bytes() const = 0;
  virtual const Tiling& tiling() const = 0;
  virtual Stream& compute() = 0;
  virtual Stream& communication() = 0;

  // Memory is ordered by the compute stream. Work on the other stream must start after a point in
  // the compute stream, and its tensors must be held until the compute stream has waited for it.
  virtual std::byte* allocate(int64_t bytes) { return pool_.allocate(bytes); }
  virtual void release(std::byte* start, int64_t /*bytes*/) { pool_.release(start); }

  Pool& pool() { return pool_; }

 private:
  Pool pool_{*this};
};

}  // namespace moiety
