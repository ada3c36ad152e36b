// The decoder in generation.
#include "model/decoder/decoder.h"

namespace moiety {

KvCache Decoder::make_cache(int64_t sequences, int64_t capacity) const {
  Device& device = store_.device();
  KvCache cache{{}, capacity, std::vector<int64_t>(sequences)};
  for (int layer = 0; layer < model_.layers(); ++layer) {
    cache.layers.emplace_back(device, store_.precision(),
                              Shape{sequences * capacity, 2 * heads_of(model_).key_width()});
  }
  if (model_.attention().modality_bias()) {
    cache.kinds = Tensor(device, DType::kF32, {sequences * capacity});
  }
  if (has_gated_fusion(model_)) {
    cache.features = Tensor(device, store_.precision(), {0, model_.width()});
    cache.seen.resize(sequences);
    cache.cross_layers.resize(model_.layers());
  }
  return cache;
}

Tensor Decoder::next_logits(const std::vector<Prompt>& fed, KvCache& cache) {
  require(fed.size() <= cache.lengths.size(), "generation: the cache has too few sequences");
  Batch batch;
  std::vector<int32_t> last_rows;
  std::vector<Span> spans;
  std::vector<Range> documents;
  for (int64_t sequence = 0; sequence < std::ssize(cache.lengths); ++sequence) {
    const int64_t first = std::ssize(batch.tokens);
    const int64_t count = sequence < std::ssize(fed) ? std::ssize(fed[sequence].tokens) : 0;
    documents.push_back({first, first + count});
    if (count == 0) continue;
    const auto& [tokens, media] = fed[sequence];
    int64_t& length = cache.lengths[sequence];
    length += count;
    require(length <= cache.capacity, "generation: the cache is full");
    spans.push_back(
        {documents.back(), {sequence * cache.capacity, sequence * cache.capacity + length}});
    batch.lengths.push_back(count);
    batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
    for (const MediaItem& item : media) {
      batch.media.emplace_back(item).rows = {first + item.rows.begin, first + item.rows.end};
    }
    last_rows.push_back(static_cast<int32_t>(first + count - 1));
  }
  Pass pass = begin_pass(idle_, batch.lengths, std::move(spans));
  pass.cache = &cache;
  Strands strands;
  add_strand(strands, std::move(pass), batch, documents);
  run_blocks(idle_, strands);
  return logits_after(final_states(strands.front()).value, last_rows);
}

Tensor Decoder::next_logits(const std::vector<std::vector<int32_t>>& tokens, KvCache& cache) {
  std::vector<Prompt> fed;
  for (const std::vector<int32_t>& each : tokens) fed.push_back({each});
  return next_logits(fed, cache);
}

}  // namespace moiety
