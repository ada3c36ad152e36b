#include "model/batch.h"

#include <algorithm>
#include <numeric>

#include "runtime/kernels/team.h"

namespace moiety {

void Batch::append(std::span<const int32_t> sample) {
  const auto end = std::ranges::find(sample, kPadding);
  if (end - sample.begin() < 2) return;
  tokens.insert(tokens.end(), sample.begin(), end - 1);
  targets.insert(targets.end(), sample.begin() + 1, end);
  lengths.push_back(end - sample.begin() - 1);
}

void Batch::pack_answer(std::span<const int32_t> row, int64_t prompt_length) {
  const int64_t first = std::ssize(tokens);
  const int64_t unscored = larger(prompt_length - 1, 0);
  tokens.insert(tokens.end(), row.begin(), row.end() - 1);
  targets.insert(targets.end(), unscored, kernels::kNone);
  targets.insert(targets.end(), row.begin() + 1 + unscored, row.end());
  lengths.back() += std::ssize(row) - 1;
  breaks.push_back(first);
  answers.push_back({first + unscored, std::ssize(tokens)});
}

std::vector<Range> Batch::documents() const {
  std::vector<int64_t> ends(lengths.size());
  std::partial_sum(lengths.begin(), lengths.end(), ends.begin());
  std::vector<int64_t> bounds;
  std::ranges::merge(ends, breaks, std::back_inserter(bounds));
  std::vector<Range> result;
  int64_t begin = 0;
  for (const int64_t end : bounds) {
    if (end > begin) result.push_back({begin, end});
    begin = end;
  }
  return result;
}

int64_t Batch::target_count() const {
  return std::ssize(targets) - std::ranges::count(targets, kernels::kNone);
}

}  // namespace moiety
