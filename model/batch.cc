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

std::vector<Batch> Batch::halves() const {
  std::vector<Batch> parts;
  Range rows;
  for (const int64_t half : {0, 1}) {
    const Range sequences = Range{0, std::ssize(lengths)}.part(half, 2);
    const auto some = [](const auto& all, Range range) {
      return std::vector(all.begin() + range.begin, all.begin() + range.end);
    };
    Batch& part = parts.emplace_back();
    part.lengths = some(lengths, sequences);
    rows = {rows.end, std::reduce(part.lengths.begin(), part.lengths.end(), rows.end)};
    part.tokens = some(tokens, rows);
    part.targets = some(targets, rows);
    for (const int64_t row : breaks) {
      if (rows.begin <= row && row < rows.end) part.breaks.push_back(row - rows.begin);
    }
  }
  return parts;
}

int64_t Batch::target_count() const {
  return std::ssize(targets) - std::ranges::count(targets, kernels::kNone);
}

}  // namespace moiety
