#include "launcher/losses/retrieval.h"

#include <limits>
#include <unordered_set>

namespace moiety {
namespace {

constexpr int64_t kQueriesAtOnce = 256;
constexpr size_t kWiderRecall = 5;

// Counts to kWiderRecall. A tie counts against the query, so equal embeddings find nothing.
size_t wrong_matches_ahead(const Pairs& all, int side, int64_t query,
                           std::span<const float> scores) {
  const std::vector<uint64_t>& queries = all.sides[side].hashes;
  const std::vector<uint64_t>& candidates = all.sides[1 - side].hashes;
  std::unordered_set<uint64_t> right;
  float best = -std::numeric_limits<float>::infinity();
  for (size_t pair = 0; pair < scores.size(); ++pair) {
    if (queries[pair] != queries[query]) continue;
    right.insert(candidates[pair]);
    best = std::max(best, scores[pair]);
  }
  std::unordered_set<uint64_t> ahead;
  for (size_t pair = 0; pair < scores.size() && ahead.size() < kWiderRecall; ++pair) {
    if (!(scores[pair] < best) && !right.contains(candidates[pair])) ahead.insert(candidates[pair]);
  }
  return ahead.size();
}

}  // namespace

RetrievalSums score_retrieval(const LocalModel& model, const Pairs& own) {
  const PairScores pairs(model, own);
  const int64_t count = pairs.all().size();
  RetrievalSums sums{static_cast<double>(own.size())};
  for (const int side : {0, 1}) {
    for (int64_t first = pairs.own().begin; first < pairs.own().end; first += kQueriesAtOnce) {
      const Range queries{first, smaller(first + kQueriesAtOnce, pairs.own().end)};
      const std::vector<float> block = pairs.scores(side, queries);
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        const auto scores = std::span(block).subspan((query - first) * count, count);
        const size_t ahead = wrong_matches_ahead(pairs.all(), side, query, scores);
        sums.loss += (log_sum_exp(scores) - scores[query]) / 2;
        sums.first[side] += ahead == 0 ? 1 : 0;
        sums.in_first_five[side] += ahead < kWiderRecall ? 1 : 0;
      }
    }
  }
  return sums;
}

}  // namespace moiety
