// The indexer of DeepSeek's sparse attention. A query's score for a key is Σₕ wₕ · relu(qₕ · k).
#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

struct IndexProducts {
  Matrix products;  // fp32 [queries · heads, keys]
  Matrix weights;   // fp32 [queries, heads]
  int64_t heads;

  MOIETY_SHARED auto score(auto at, int64_t query) const {
    auto total = at.fill(0);
    for (int64_t head = 0; head < heads; ++head) {
      const auto product = at.load(products.fp32_row(query * heads + head));
      total = total + where_less(product, 0.0F, 0.0F, product) * weights.fp32_row(query)[head];
    }
    return total;
  }
};

// A score that is NaN becomes 0, so that every query finds its keys.
struct IndexScores {
  IndexProducts index;
  Matrix scores;  // fp32
  int64_t keys;

  MOIETY_SHARED void operator()(const auto& team, int64_t query) const {
    team.each(keys, [&](auto at) {
      const auto score = index.score(at, query);
      at.store(scores.fp32_row(query), where_equal(score, score, score, 0.0F));
    });
  }
};

// Lists the first `counts` keys from `firsts` on. The rest of the row repeats them.
struct ListKeys {
  const int32_t *firsts, *counts;
  int32_t* keys;
  int64_t width;

  MOIETY_SHARED void operator()(const auto& team, int64_t query) const {
    team.each_index(width, [&](int64_t place) {
      keys[query * width + place] = firsts[query] + static_cast<int32_t>(place) % counts[query];
    });
  }
};

// Lists in order the `top_k` keys with the highest scores, and of equal ones the latest. Query q
// has `visible + q` scores, which are more than that.
struct SelectKeys {
  static constexpr int kSegments = 64;  // of a row, that lanes take

  Matrix scores;  // fp32
  int64_t visible;
  int32_t first_key, top_k;
  int32_t* keys;
  int32_t* tallies;  // [queries, 2 · kSegments]

  // Floats in the order of their numbers.
  static MOIETY_SHARED float numbered(int64_t number) {
    return bit_copy<float>(static_cast<uint32_t>(number < 0 ? 0x80000000LL - number : number));
  }

  // By bisection, one that `top_k` scores reach and no more than so many pass.
  MOIETY_SHARED float threshold(const auto& team, const float* own, int64_t count) const {
    constexpr int64_t kOfInfinity = 0x7f800000;
    Range numbers{-kOfInfinity, kOfInfinity + 1};
    while (numbers.size() > 1) {
      const int64_t middle = numbers.begin + numbers.size() / 2;
      const float tried = numbered(middle);
      const float reach = team.sum(
          count, [&](auto at) { return where_less(at.load(own), tried, at.fill(0), 1.0F); });
      if (reach == static_cast<float>(top_k)) return tried;
      (reach > static_cast<float>(top_k) ? numbers.begin : numbers.end) = middle;
    }
    return numbered(numbers.begin);
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t query) const {
    const float* own = scores.fp32_row(query);
    const Range all{0, visible + query};
    const float least = threshold(team, own, all.end);
    int32_t* above = tallies + query * 2 * kSegments;
    int32_t* equal = above + kSegments;
    const auto segment_of = [&, size = divide_up(all.end, kSegments)](int64_t index) {
      return Range{index * size, smaller(all.end, (index + 1) * size)};
    };
    team.each_index(kSegments, [&](int64_t index) {
      int32_t higher = 0;
      int32_t same = 0;
      for (Range left = segment_of(index); left.begin < left.end; ++left.begin) {
        higher += own[left.begin] > least ? 1 : 0;
        same += own[left.begin] == least ? 1 : 0;
      }
      above[index] = higher;
      equal[index] = same;
    });
    team.sync();
    // From here on, each segment has its first place, and how many equal scores are still to skip.
    team.each_index(1, [&](int64_t) {
      int32_t skipped = -top_k;
      for (int index = 0; index < kSegments; ++index) skipped += above[index] + equal[index];
      for (int32_t index = 0, place = 0; index < kSegments; ++index) {
        const int32_t skips = equal[index] < skipped ? equal[index] : skipped;
        const int32_t taken = above[index] + equal[index] - skips;
        above[index] = place;
        equal[index] = skips;
        place += taken;
        skipped -= skips;
      }
    });
    team.sync();
    team.each_index(kSegments, [&](int64_t index) {
      int32_t* next = keys + query * top_k + above[index];
      int32_t skips = equal[index];
      for (Range left = segment_of(index); left.begin < left.end; ++left.begin) {
        if (own[left.begin] > least || (own[left.begin] == least && --skips < 0))
          *next++ = first_key + static_cast<int32_t>(left.begin);
      }
    });
  }
};

// KL(targets ‖ softmax(scores)) over a query's selected keys, and its gradient times `scale`.
struct IndexerLoss {
  IndexProducts index;
  const int32_t* counts;
  Matrix targets;    // fp32, in any scale. They are overwritten
  Matrix scores;     // fp32 scratch space
  Matrix dproducts;  // absent if there is no gradient
  Matrix dweights;   // fp32
  float* losses;
  int64_t width;
  float scale;

  MOIETY_SHARED void operator()(const auto& team, int64_t query) const {
    float* target = targets.fp32_row(query);
    float* own = scores.fp32_row(query);
    const auto if_selected = [count = static_cast<float>(counts[query])](auto at, auto yes,
                                                                         float no) {
      return where_less(at.columns(), count, yes, no);
    };
    const float top = team.max(width, [&](auto at) {
      const auto score = if_selected(at, index.score(at, query), -kInfinity);
      at.store(own, score);
      return score;
    });
    const float lse = top + logf(team.sum(width, [&](auto at) { return exp(at.load(own) - top); }));
    const float share = 1 / team.sum(width, [&](auto at) { return at.load(target); });
    const float cross_entropy = team.sum(width, [&](auto at) {
      const auto logs = at.load(own) - lse;
      const auto wanted = at.load(target) * share;
      at.store(own, (exp(logs) - wanted) * scale);
      return if_selected(at, wanted * logs, 0);
    });
    team.sync();
    team.each_index(width, [&](int64_t key) {
      const float wanted = target[key] * share;
      target[key] = wanted > 0 ? wanted * logf(wanted) : 0;
    });
    team.sync();
    team.set(losses + query,
             team.sum(width, [&](auto at) { return at.load(target); }) - cross_entropy);
    for (int64_t head = 0; head < index.heads && dproducts.present(); ++head) {
      const int64_t row = query * index.heads + head;
      const float weight = index.weights.fp32_row(query)[head];
      team.set(dweights.fp32_row(query) + head, team.sum(width, [&](auto at) {
        const auto product = at.load(index.products.fp32_row(row));
        const auto passed = where_less(0.0F, product, at.load(own), 0.0F);
        at.store(team.row(dproducts, row), passed * weight);
        return passed * product;
      }));
    }
  }
};

}  // namespace moiety::kernels
