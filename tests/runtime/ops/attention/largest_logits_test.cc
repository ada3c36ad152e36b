#include "runtime/ops/attention/largest_logits.h"

#include "tests/support/devices.h"
#include "tests/support/reference.h"

namespace moiety::test {
namespace {

MOIETY_ON_EACH_DEVICE(LargestLogits);

// The second span has more queries than a CPU's block, and more keys than are multiplied at once.
TEST_P(LargestLogits, AreThoseThatEachGroupOfHeadsSees) {
  const Heads heads{.queries = 6, .keys = 3, .size = 2};
  const std::vector<Span> spans{{{0, 5}, {0, 5}}, {{5, 72}, {5, 1040}}};
  const reference::Row q = reference::random_values(72 * heads.query_width(), 1);
  const reference::Row kv = reference::random_values(1040 * heads.kv_width(), 2);
  const ops::Qkv views = ops::qkv_views(Var(upload(device(), q, {72, heads.query_width()})),
                                        Var(upload(device(), kv, {1040, heads.kv_width()})), heads);
  for (const auto& [causal, window] : {std::pair(true, 0), {true, 1}, {true, 9}, {false, 0}}) {
    reference::Row expected{0, 100, 0};
    const Tensor largest = upload(device(), expected, {heads.keys});
    for (const auto& [queries, keys] : spans) {
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        const int64_t end = keys.end - (causal ? queries.end - 1 - query : 0);
        for (int64_t key = window == 0 ? keys.begin : larger(keys.begin, end - window); key < end;
             ++key) {
          for (int64_t head = 0; head < heads.queries; ++head) {
            const double* a = &q[query * heads.query_width() + head * 2];
            const double* b = &kv[key * heads.kv_width() + head / 2 * 2];
            expected[head / 2] = std::max(expected[head / 2], 3 * (a[0] * b[0] + a[1] * b[1]));
          }
        }
      }
    }
    ops::raise_to_largest_logits(largest, views, spans,
                                 {.window = window, .causal = causal, .scale = 3});
    EXPECT_TRUE(all_close(download(largest), expected, 1e-6)) << causal << " " << window;
  }
}

}  // namespace
}  // namespace moiety::test
