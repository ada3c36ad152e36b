#include "runtime/ops/attention/indexer.h"

#include "runtime/kernels/indexer.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {
namespace {

using kernels::SelectKeys;

// The keys whose products with a block of queries exist at once.
int64_t most_keys(int64_t heads, const Tiling& tiling) {
  const int64_t elements = tiling.small_tasks ? 1 << 19 : 1 << 25;
  return round_up(divide_up(elements, heads * tiling.attention_queries), 64);
}

// As if each query took the first keys that it sees.
Selection first_keys(Device& device, int64_t rows, const std::vector<Span>& spans, int64_t width) {
  std::vector<int32_t> firsts(rows);
  std::vector<int32_t> counts(rows, 1);
  for (const auto& [queries, keys] : spans) {
    for (int64_t row = queries.begin; row < queries.end; ++row) {
      firsts[row] = static_cast<int32_t>(keys.begin);
      counts[row] = static_cast<int32_t>(smaller(width, keys.size() - (queries.end - 1 - row)));
    }
  }
  Selection selection{Tensor(device, DType::kI32, {rows, width}),
                      Tensor::from_host(device, counts)};
  const Tensor uploaded = Tensor::from_host(device, firsts);
  device.compute().launch(
      {rows, width}, kernels::ListKeys{uploaded.data<int32_t>(), selection.counts.data<int32_t>(),
                                       selection.keys.data<int32_t>(), width});
  return selection;
}

}  // namespace

int64_t select_keys_bytes(int64_t heads, int64_t length, const Tiling& tiling) {
  const int64_t for_query = heads * smaller(most_keys(heads, tiling), padded_width(length)) +
                            padded_width(length) + int64_t{2} * SelectKeys::kSegments;
  return tiling.attention_queries * for_query * size_of(DType::kF32) + 3 * Pool::kAlignment;
}

Selection select_keys(const IndexInputs& inputs, const std::vector<Span>& spans, int64_t top_k) {
  const Tensor& keys = inputs.keys.value;
  const Tensor& weights = inputs.weights.value;
  Device& device = keys.device();
  Stream& stream = device.compute();
  int64_t longest = 1;
  for (const Span& span : spans) longest = larger(longest, span.keys.size());
  Selection selection = first_keys(device, weights.rows(), spans, selection_width(top_k, longest));
  if (longest <= top_k) return selection;

  const int64_t heads = weights.width();
  const int64_t block = smaller(weights.rows(), device.tiling().attention_queries);
  const int64_t run = smaller(most_keys(heads, device.tiling()), padded_width(longest));
  const Tensor products = weights.like({block * heads, run});
  const Tensor scores = weights.like({block, padded_width(longest)});
  const Tensor tallies = selection.keys.like({block, int64_t{2} * SelectKeys::kSegments});
  const Matrix by_head = inputs.queries.value.reshaped({weights.size(), keys.width()}).matrix();
  for (const Span& span : spans) {
    const int64_t ahead = span.keys.size() - span.queries.end;  // of a row, to its position
    for (int64_t first = larger(span.queries.begin, top_k - ahead); first < span.queries.end;
         first += block) {
      const Range queries{first, smaller(first + block, span.queries.end)};
      for (int64_t key = 0; key < queries.end + ahead; key += run) {
        const int64_t count = smaller(run, queries.end + ahead - key);
        stream.gemm({queries.size() * heads, count, keys.width(),
                     plain(by_head.from(first * heads)),
                     transposed(keys.matrix().from(span.keys.begin + key)),
                     plain(products.matrix()), false, 1, "index scores"});
        stream.launch({queries.size(), count},
                      kernels::IndexScores{{products.matrix(), weights.matrix().from(first), heads},
                                           scores.matrix().from(0, key),
                                           count});
      }
      stream.launch(
          {queries.size(), queries.end + ahead},
          SelectKeys{scores.matrix(), first + ahead + 1, static_cast<int32_t>(span.keys.begin),
                     static_cast<int32_t>(top_k), selection.keys.slice(queries).data<int32_t>(),
                     tallies.data<int32_t>()});
    }
  }
  return selection;
}

void indexer_loss(Tape& tape, const IndexInputs& inputs, const Selection& selection,
                  const Tensor& targets, const LossTerm& term) {
  const Tensor& keys = inputs.keys.value;
  const Tensor& weights = inputs.weights.value;
  const int64_t heads = weights.width();
  const bool learns = tape.records({inputs.queries, inputs.weights, inputs.keys});
  const Tensor dqueries = learns ? inputs.queries.value.like() : Tensor();
  const Tensor dweights = weights.like();
  const Tensor dkeys = learns ? Tensor::zeros(keys.device(), DType::kF32, keys.shape()) : Tensor();
  const Tensor losses = weights.like({weights.rows()});
  const auto by_head = [&](const Tensor& queries, Range block) {
    return queries.slice(block).reshaped({block.size() * heads, keys.width()}).matrix();
  };
  SelectedKeys selected(selection, keys, keys.width(), heads);
  const Tensor scores = weights.like({selected.products.rows() / heads, selection.width()});
  selected.each_block({0, weights.rows()}, [&](Range block) {
    const Matrix queries = by_head(inputs.queries.value, block);
    selected.multiply(queries);
    keys.device().compute().launch(
        {block.size(), selection.width(), keys.dtype()},
        kernels::IndexerLoss{
            {selected.products.matrix(), weights.matrix().from(block.begin), heads},
            selection.counts.slice(block).data<int32_t>(),
            targets.matrix().from(block.begin),
            scores.matrix(),
            learns ? selected.weights.matrix() : Matrix{},
            dweights.matrix().from(block.begin),
            losses.slice(block).data<float>(),
            selection.width(),
            term.gradient_scale()});
    if (!learns) return;
    selected.mix(by_head(dqueries, block), keys.width());
    selected.add_to_keys(queries, dkeys);
  });
  term.add(tape, losses);
  tape.record({inputs.queries, inputs.weights, inputs.keys}, {},
              [=, of_queries = inputs.queries.grad, of_weights = inputs.weights.grad,
               of_keys = inputs.keys.grad] {
                of_queries->add(dqueries);
                of_weights->add(dweights);
                of_keys->add(converted(dkeys, dqueries.dtype()));
              });
}

}  // namespace moiety::ops
