#include "runtime/core/pool.h"

#include <algorithm>

#include "runtime/core/error.h"
#include "runtime/core/portable.h"

namespace moiety {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kHugePage = 2 * kMiB;
constexpr int64_t kSmallestSegment = 64 * kMiB;

}  // namespace

std::byte* Pool::allocate(int64_t bytes) {
  bytes = round_up(larger(bytes, 1), kAlignment);
  if (bytes > limit_ - bytes_in_use_) run_out(bytes);
  if (free_by_size_.empty() || free_by_size_.rbegin()->first < bytes) grow(bytes);
  std::byte* start = free_by_size_.lower_bound({bytes, nullptr})->second;
  const Block found = blocks_.at(start);
  erase(blocks_.find(start));
  blocks_[start] = {bytes, found.segment, false};
  if (found.bytes > bytes) add_free(start + bytes, found.bytes - bytes, found.segment);
  bytes_in_use_ += bytes;
  peak_bytes_in_use_ = std::max(peak_bytes_in_use_, bytes_in_use_);
  return start;
}

void Pool::release(std::byte* start) {
  const auto block = blocks_.find(start);
  int64_t bytes = block->second.bytes;
  std::byte* segment = block->second.segment;
  bytes_in_use_ -= bytes;
  const auto joins = [&](Blocks::iterator other) {
    return other != blocks_.end() && other->second.free && other->second.segment == segment;
  };
  if (const auto next = std::next(block); joins(next)) {
    bytes += next->second.bytes;
    erase(next);
  }
  if (block != blocks_.begin() && joins(std::prev(block))) {
    start = std::prev(block)->first;
    bytes += std::prev(block)->second.bytes;
    erase(std::prev(block));
  }
  erase(block);
  add_free(start, bytes, segment);
}

void Pool::trim() {
  std::erase_if(segments_, [&](const auto& segment) {
    const auto [start, bytes] = segment;
    const auto block = blocks_.find(start);
    if (!block->second.free || block->second.bytes != bytes) return false;
    erase(block);
    source_.unreserve(start, bytes);
    bytes_reserved_ -= bytes;
    return true;
  });
}

void Pool::grow(int64_t bytes) {
  // The headroom lets the next step's slightly larger request fit in the same segment.
  const int64_t headroom = smaller(bytes / 8, kSmallestSegment);
  int64_t size = round_up(larger(bytes + headroom, kSmallestSegment), kHugePage);
  std::byte* segment = source_.reserve(size);
  if (segment == nullptr) {
    trim();
    size = round_up(bytes, kHugePage);
    segment = source_.reserve(size);
  }
  if (segment == nullptr) run_out(bytes);
  segments_[segment] = size;
  bytes_reserved_ += size;
  ++segments_taken_;
  add_free(segment, size, segment);
}

void Pool::run_out(int64_t bytes) const {
  fail("out of memory: asked for ", divide_up(bytes, kMiB), " MiB with ", bytes_in_use_ / kMiB,
       " MiB in use. Lower train.micro_batch, set memory.recompute, or use more ranks");
}

void Pool::add_free(std::byte* start, int64_t bytes, std::byte* segment) {
  blocks_[start] = {bytes, segment, true};
  free_by_size_.emplace(bytes, start);
}

void Pool::erase(Blocks::iterator block) {
  free_by_size_.erase({block->second.bytes, block->first});
  blocks_.erase(block);
}

}  // namespace moiety
