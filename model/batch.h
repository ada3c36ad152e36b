#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/core/portable.h"

namespace moiety {

// Fills a sample that is shorter than the rest.
inline constexpr int32_t kPadding = -1;

// Sequences laid end to end, on the host. It may be empty.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // kernels::kNone where there is no loss
  std::vector<int64_t> lengths;
  // Rows at which a document begins, in order. Attention and positions start again there, but the
  // routers' statistics are still those of whole sequences.
  std::vector<int64_t> breaks;
  std::vector<Range> answers;  // the rows whose targets make up each

  // A sample of n + 1 tokens gives n inputs and, shifted by one, their targets. Padding at its end
  // is left out, so it counts nowhere.
  void append(std::span<const int32_t> sample);
  // Adds a prompt and its answer to the last sequence, as a document with loss on the answer only.
  void pack_answer(std::span<const int32_t> row, int64_t prompt_length);

  // The stretches of rows within which tokens attend to each other.
  std::vector<Range> documents() const;
  int64_t target_count() const;
  // The first half of the sequences and the rest, without their `answers`.
  std::vector<Batch> halves() const;
};

}  // namespace moiety
