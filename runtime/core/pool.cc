#include "runtime/core/pool.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/portable.h"

namespace moiety {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kHugePage = 2 * kMiB;
constexpr int64_t kSmallestSegment = 64 * kMiB;

}  // namespace

bool Pool::reserve(int64_t bytes) {
  trim();
  if (observer_) observer_->reserved();
  return bytes == 0 || add_segment(bytes);
}

std::byte* Pool::allocate(int64_t bytes) {
  const int64_t used = round_up(larger(bytes, 1), kAlignment);
  if (used > limit_ - bytes_in_use_) run_out(used);
  const int64_t gap = observer_ && observer_->wants_gaps() ? kAlignment : 0;
  const int64_t taken = used + gap;
  if (free_by_size_.empty() || free_by_size_.rbegin()->first < taken) grow(taken);
  std::byte* start = free_by_size_.lower_bound({taken, nullptr})->second;
  const Block found = blocks_.at(start);
  erase(blocks_.find(start));
  blocks_[start] = {taken, found.segment, false, gap};
  if (found.bytes > taken) add_free(start + taken, found.bytes - taken, found.segment);
  bytes_in_use_ += used;
  peak_bytes_in_use_ = std::max(peak_bytes_in_use_, bytes_in_use_);
  if (observer_) observer_->allocated(start, bytes);
  return start;
}

void Pool::release(std::byte* start) {
  if (observer_) observer_->released(start);
  const auto block = blocks_.find(start);
  int64_t bytes = block->second.bytes;
  std::byte* segment = block->second.segment;
  bytes_in_use_ -= bytes - block->second.gap;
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

bool Pool::add_segment(int64_t bytes) {
  bytes = round_up(bytes, kHugePage);
  std::byte* segment = source_.reserve(bytes);
  if (segment == nullptr) return false;
  segments_[segment] = bytes;
  bytes_reserved_ += bytes;
  ++segments_taken_;
  add_free(segment, bytes, segment);
  return true;
}

void Pool::grow(int64_t bytes) {
  // The headroom lets the next step's slightly larger request fit in the same segment.
  const int64_t headroom = smaller(bytes / 8, kSmallestSegment);
  if (add_segment(larger(bytes + headroom, kSmallestSegment))) return;
  trim();
  if (!add_segment(bytes)) run_out(bytes);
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
