// Sparse attention, its indexer, and the ops that adapt an MoE layer's gates.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/ops/attention/indexer.h"
#include "runtime/ops/attention/sparse.h"
#include "runtime/ops/identity_experts.h"
#include "tests/runtime/ops/op_cases.h"
#include "tests/support/devices.h"

namespace moiety::test {
namespace {

using reference::Row;
using reference::Rows;

double dot_of(const Row& a, int64_t in_a, const Row& b, int64_t in_b, int64_t size) {
  return std::inner_product(a.begin() + in_a, a.begin() + in_a + size, b.begin() + in_b, 0.0);
}

Row as_weights(Row scores) {
  double total = 0;
  for (double& score : scores) total += score = std::exp(score);
  for (double& score : scores) score /= total;
  return scores;
}

double index_score(const Row& query, const Row& weights, const Row& key) {
  double score = 0;
  for (int64_t head = 0; head < std::ssize(weights); ++head)
    score += weights[head] *
             std::max(0.0, dot_of(query, head * std::ssize(key), key, 0, std::ssize(key)));
  return score;
}

// Every query has key 0, and then every other key from its own on.
struct FixedSelection {
  int32_t queries, keys, width;

  int32_t count(int32_t query) const { return std::min(query + 1, width); }
  int32_t key(int32_t query, int32_t place) const {
    return place == 0 ? 0 : (query + 2 * place) % keys;
  }

  ops::Selection on(Device& device) const {
    std::vector<int32_t> all;
    std::vector<int32_t> counts;
    for (int32_t query = 0; query < queries; ++query) {
      counts.push_back(count(query));
      for (int32_t place = 0; place < width; ++place)
        all.push_back(key(query, place % count(query)));
    }
    return {Tensor::from_host(device, all).reshaped({queries, width}),
            Tensor::from_host(device, counts)};
  }
};

// The reference expands each key and value.
OpCase sparse_attention_case(const char* name, FixedSelection selected, Heads heads, int64_t rank,
                             int64_t rotated) {
  constexpr float kScale = 0.3F;
  const int64_t unrotated = heads.size - rotated;
  const int64_t stride = unrotated + heads.value_size;
  const auto attend = [=](const Row& query, int64_t head, int32_t row, const Rows& latents,
                          const Rows& expanded) {
    Row scores;
    for (int32_t place = 0; place < selected.count(row); ++place) {
      const int32_t key = selected.key(row, place);
      scores.push_back(kScale *
                       (dot_of(query, head * heads.size, expanded[key], head * stride, unrotated) +
                        dot_of(query, head * heads.size + unrotated, latents[key], rank, rotated)));
    }
    Row out(heads.value_size);
    int32_t place = 0;
    for (const double weight : as_weights(scores)) {
      const auto value = expanded[selected.key(row, place++)].begin() + head * stride + unrotated;
      out = reference::add(out, Row(value, value + heads.value_size), weight);
    }
    return out;
  };
  return {concat("sparse_attention_", name),
          {{kActivation, {selected.queries, heads.query_width()}},
           {kActivation, {selected.keys, rank + rotated}},
           {kActivation, {rank, heads.queries * stride}, 0.3}},
          [=](OpInputs& in) {
            return Vars{ops::sparse_attention(in.tape, {heads, in.vars[0], in.vars[1], in.vars[2]},
                                              selected.on(in.device), kScale)};
          },
          [=](const ReferenceInputs& in) {
            const Rows latents = in.rows(1);
            const Rows up = in.rows(2);
            Rows expanded(selected.keys, Row(heads.queries * stride));
            for (int64_t i = 0; i < selected.keys * rank; ++i)
              expanded[i / rank] =
                  reference::add(expanded[i / rank], up[i % rank], latents[i / rank][i % rank]);
            Rows out;
            for (const Row& query : in.rows(0)) {
              const auto row = static_cast<int32_t>(out.size());
              Row& own = out.emplace_back();
              for (int64_t head = 0; head < heads.queries; ++head)
                std::ranges::copy(attend(query, head, row, latents, expanded),
                                  std::back_inserter(own));
            }
            return Expected{{out}};
          }};
}

OpCase indexer_loss_case(const char* name, FixedSelection selected, int64_t heads, int64_t size) {
  const auto target = [=](int32_t query, int32_t place) {
    return place < selected.count(query)
               ? static_cast<float>((query + place * place + 1) % 5 + (place == 0 ? 1 : 0))
               : 0;
  };
  return {concat("indexer_loss_", name),
          {{kActivation, {selected.queries, heads * size}},
           {kFp32Activation, {selected.queries, heads}, 0.3},
           {kActivation, {selected.keys, size}}},
          [=](OpInputs& in) {
            std::vector<float> targets(int64_t{selected.queries} * selected.width);
            for (int32_t i = 0; i < std::ssize(targets); ++i)
              targets[i] = target(i / selected.width, i % selected.width);
            ops::indexer_loss(
                in.tape, {in.vars[0], in.vars[1], in.vars[2]}, selected.on(in.device),
                Tensor::from_host(in.device, targets).reshaped({selected.queries, selected.width}),
                in.terms[0]);
            return Vars{};
          },
          [=](const ReferenceInputs& in) {
            const std::array all{in.rows(0), in.rows(1), in.rows(2)};
            double loss = 0;
            for (int32_t query = 0; query < selected.queries; ++query) {
              Row scores;
              double total = 0;
              for (int32_t place = 0; place < selected.count(query); ++place) {
                scores.push_back(
                    index_score(all[0][query], all[1][query], all[2][selected.key(query, place)]));
                total += target(query, place);
              }
              int32_t place = 0;
              for (const double share : as_weights(scores)) {
                const double wanted = target(query, place++) / total;
                loss += wanted > 0 ? wanted * std::log(wanted / share) : 0;
              }
            }
            return Expected{{}, {loss}};
          }};
}

OpCase identity_experts_case(int64_t tokens, int64_t width) {
  constexpr int32_t kExperts = 4;
  std::vector<int32_t> choices(3 * tokens);
  for (int32_t i = 0; i < std::ssize(choices); ++i) choices[i] = i * i % 7;
  for (size_t i = 0; i < choices.size(); i += 5) choices[i] = kExperts + 1;
  return {concat("identity_experts_", tokens),
          {{kActivation, {tokens, width}},
           {kActivation, {tokens, width}},
           {kFp32Activation, {tokens, 3}}},
          [=](OpInputs& in) {
            return Vars{ops::add_identity_experts(
                in.tape, in.vars[0], in.vars[1],
                Tensor::from_host(in.device, choices).reshaped({tokens, 3}), in.vars[2], kExperts)};
          },
          [=](const ReferenceInputs& in) {
            Rows out = in.rows(0);
            for (size_t i = 0; i < choices.size(); ++i) {
              if (choices[i] >= kExperts)
                out[i / 3] = reference::add(out[i / 3], in.rows(1)[i / 3], in.flat(2)[i]);
            }
            return Expected{{out}};
          }};
}

MOIETY_ON_EACH_DEVICE(Indexer);

// Whole numbers give exact scores, and many ties.
TEST_P(Indexer, SelectsTheHighestScoresAndOfEqualOnesTheLatest) {
  constexpr int64_t kTopK = 11;
  constexpr int64_t kRows = 170;
  const std::vector<Span> spans{
      {{0, 150}, {0, 150}}, {{150, 155}, {150, 155}}, {{155, kRows}, {200, 4400}}};
  const auto whole_numbers = [](int64_t rows, int64_t width) {
    Row values = reference::random_values(rows * width, width, 3);
    for (double& value : values) value = std::round(value);
    return reference::to_rows(values, width);
  };
  const Rows queries = whole_numbers(kRows, int64_t{2} * 5);
  const Rows weights = whole_numbers(kRows, 2);
  const Rows keys = whole_numbers(4400, 5);
  const auto on_device = [&](const Rows& rows) {
    const Row values = reference::flatten(rows);
    return Var(Tensor::from_host(device(), std::vector<float>(values.begin(), values.end()))
                   .reshaped({std::ssize(rows), std::ssize(rows[0])}));
  };
  const ops::Selection found =
      ops::select_keys({on_device(queries), on_device(weights), on_device(keys)}, spans, kTopK);
  const std::vector<int32_t> listed = found.keys.to_host<int32_t>();
  const std::vector<int32_t> counts = found.counts.to_host<int32_t>();
  for (const Span& span : spans) {
    for (int64_t row = span.queries.begin; row < span.queries.end; ++row) {
      std::vector<int32_t> best(span.keys.size() - (span.queries.end - 1 - row));
      std::iota(best.begin(), best.end(), span.keys.begin);
      std::ranges::sort(best, std::greater(), [&](int32_t key) {
        return std::pair(index_score(queries[row], weights[row], keys[key]), key);
      });
      best.resize(smaller(kTopK, std::ssize(best)));
      std::ranges::sort(best);
      EXPECT_EQ(
          std::vector(listed.begin() + row * kTopK, listed.begin() + row * kTopK + counts[row]),
          best)
          << row;
    }
  }
}

TEST_P(Indexer, ListsRealKeysWhateverTheScores) {
  const auto column = [&](const std::vector<float>& values) {
    return Var(Tensor::from_host(device(), values).reshaped({std::ssize(values), 1}));
  };
  const ops::Selection found = ops::select_keys(
      {column({NAN, 1, 1}), column({1, -1, 1}), column({NAN, INFINITY, INFINITY, 0, INFINITY})},
      {{{0, 3}, {0, 5}}}, 2);
  EXPECT_EQ(found.keys.to_host<int32_t>(), (std::vector{1, 2, 0, 3, 2, 4}));
}

}  // namespace

std::vector<OpCase> sparse_op_cases() {
  return {sparse_attention_case("odd", {70, 81, 9}, {3, 3, 10, 5}, 7, 4),
          sparse_attention_case("aligned", {5, 40, 16}, {2, 2, 24, 16}, 32, 8),
          sparse_attention_case("empty", {0, 3, 1}, {2, 2, 8, 8}, 8, 2),
          indexer_loss_case("odd", {70, 81, 9}, 3, 6),
          indexer_loss_case("empty", {0, 3, 1}, 2, 8),
          identity_experts_case(13, 37),
          identity_experts_case(0, 8)};
}

}  // namespace moiety::test
