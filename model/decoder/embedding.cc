#include "model/decoder/embedding.h"

#include "runtime/base/random.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/grouping.h"
#include "runtime/ops/row_mix.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

// A row's key depends on its sample and its place there, so not on the layout.
std::vector<uint64_t> keys_of_rows(const Batch& batch, uint64_t seed) {
  constexpr uint64_t kDropoutStream = 0xd209;
  std::vector<uint64_t> keys;
  for (size_t sequence = 0; sequence < batch.lengths.size(); ++sequence) {
    const uint64_t sample = batch.samples.empty() ? sequence : batch.samples[sequence];
    const uint64_t key = random_bits(random_bits(seed, kDropoutStream), sample);
    for (int64_t row = 0; row < batch.lengths[sequence]; ++row) {
      keys.push_back(random_bits(key, row));
    }
  }
  return keys;
}

bool has_dropout(const config::Model& model) {
  return model.dropout() > 0 || model.image().encoder().dropout() > 0 ||
         model.audio().encoder().dropout() > 0;
}

}  // namespace

Inputs::Inputs(const config::Model& model, const ParameterStore* store, const Declarer& declare)
    : model_(model),
      store_(store),
      embedding_(declare.matrix("embedding", model.vocabulary(), model.width())) {
  for (const Modality modality : kMedia) {
    const MediaShape shape(model, modality);
    if (shape.enabled()) towers_.emplace_back(shape, declare.within(name_of(modality)));
  }
}

const Tower& Inputs::tower(Modality modality) const {
  for (const Tower& each : towers_) {
    if (each.shape().modality() == modality) return each;
  }
  refuse("the model takes no ", name_of(modality), ": model.", name_of(modality), ".fusion is OFF");
}

bool Inputs::is_gated(const MediaItem& item) const {
  return tower(item.modality).shape().fusion() == config::GATED;
}

// A tower with no items still runs, on no rows, so that every rank has the same tape.
Features Inputs::features(const MediaPass& pass, const Batch& batch) const {
  Features all{{}, std::vector<Range>(batch.media.size())};
  std::vector<Var> parts;
  int64_t rows = 0;
  for (const Tower& each : towers_) {
    MediaItems items;
    for (const MediaItem& item : batch.media) {
      if (&tower(item.modality) == &each) items.push_back(&item);
    }
    const Features own = each.forward(pass, items);
    for (size_t index = 0; index < items.size(); ++index) {
      const Range range = own.items[index];
      all.items[items[index] - batch.media.data()] = {rows + range.begin, rows + range.end};
    }
    parts.push_back(own.values);
    rows += own.values.value.rows();
  }
  all.values = parts.size() == 1 ? parts.front() : ops::join_rows(pass.tape, parts);
  return all;
}

Var Inputs::embed(Tape& tape, const std::vector<int32_t>& tokens) const {
  return ops::embed(tape, Tensor::from_host(store_->device(), tokens), embedding_,
                    model_.has_padding_token() ? model_.padding_token() : -1);
}

Var Inputs::interleave(Tape& tape, const Batch& batch, const Features& media) const {
  std::vector<int32_t> tokens;
  ops::RowMix mix;  // of the features, and below them the embedded tokens
  const auto add_token = [&](int32_t token) {
    const int64_t row = media.values.value.rows() + std::ssize(tokens);
    mix.add_copies({row, row + 1});
    tokens.push_back(token);
  };
  const auto add_text_up_to = [&](int64_t end) {
    while (mix.rows() < end) add_token(batch.tokens[mix.rows()]);
  };
  for (size_t index = 0; index < batch.media.size(); ++index) {
    const MediaItem& item = batch.media[index];
    add_text_up_to(item.rows.begin);
    is_gated(item) ? add_token(tower(item.modality).shape().connector().marker_token())
                   : mix.add_copies(media.items[index]);
    require(mix.rows() == item.rows.end, "an item's rows do not fit the model");
  }
  add_text_up_to(std::ssize(batch.tokens));
  return ops::mix_rows(tape, ops::join_rows(tape, {media.values, embed(tape, tokens)}),
                       std::move(mix));
}

void Inputs::describe_rows(Pass& pass, const Batch& batch) const {
  const bool biased = model_.attention().modality_bias();
  if (towers_.empty() && !biased && !model_.norm().modality_offsets()) return;
  Device& device = store_->device();
  std::vector<int32_t> modalities(batch.tokens.size());
  for (const MediaItem& item : batch.media) {
    std::fill_n(modalities.begin() + item.rows.begin, item.rows.size(),
                static_cast<int32_t>(tower(item.modality).shape().modality_of_rows()));
  }
  if (!towers_.empty()) pass.modalities = Tensor::from_host(device, modalities);
  if (biased) {
    pass.kinds.numbers =
        Tensor::from_host(device, std::vector<float>(modalities.begin(), modalities.end()));
  }
  if (biased && pass.cache != nullptr) {
    for (const auto& [queries, keys] : pass.spans) {
      ops::convert_into(pass.cache->kinds.slice({keys.end - queries.size(), keys.end}),
                        pass.kinds.numbers.slice(queries));
    }
  }
  if (!model_.norm().modality_offsets()) return;
  std::vector<float> one_hot(modalities.size() * kModalities);
  for (size_t row = 0; row < modalities.size(); ++row) {
    one_hot[row * kModalities + modalities[row]] = 1;
  }
  pass.kinds.one_hot = ops::converted(Tensor::from_host(device, one_hot), store_->precision())
                           .reshaped({std::ssize(modalities), kModalities});
}

// A document's features lie together, in order. So a row sees them from the first up to the end of
// the last item that is not after it.
MediaContext Inputs::context_of(const Pass& pass, const Batch& batch, const Features& media,
                                const std::vector<Range>& documents) const {
  KvCache* cache = pass.cache;
  const int64_t fresh = media.values.value.rows();
  MediaContext context;
  ops::RowMix mix;  // of the new features, and below them those in the cache
  size_t next = 0;
  for (size_t document = 0; document < documents.size(); ++document) {
    const int64_t first = mix.rows();
    Range rows = documents[document];
    const auto close_span = [&](int64_t end) {
      if (end > rows.begin && mix.rows() > first) {
        context.spans.push_back({{rows.begin, end}, {first, mix.rows()}});
      }
      rows.begin = end;
    };
    if (cache != nullptr) {
      mix.add_copies({fresh + cache->seen[document].begin, fresh + cache->seen[document].end});
    }
    for (; next < batch.media.size() && batch.media[next].rows.begin < rows.end; ++next) {
      if (!is_gated(batch.media[next])) continue;
      close_span(batch.media[next].rows.begin);
      mix.add_copies(media.items[next]);
    }
    close_span(rows.end);
    if (cache != nullptr) cache->seen[document] = {first, mix.rows()};
  }
  if (cache == nullptr) {
    context.features = ops::mix_rows(pass.tape, media.values, std::move(mix));
    return context;
  }
  if (mix.rows() > cache->features.rows()) {
    cache->features =
        mix.apply(ops::join_rows(pass.tape, {media.values, Var(cache->features)}).value);
    std::ranges::fill(cache->cross_layers, Tensor());
  }
  context.features = Var(cache->features);
  return context;
}

Var Inputs::forward(Pass& pass, const Batch& batch, const std::vector<Range>& documents,
                    std::optional<uint64_t> seed, bool recomputes) const {
  describe_rows(pass, batch);
  const std::vector<uint64_t> keys =
      seed && has_dropout(model_) ? keys_of_rows(batch, *seed) : std::vector<uint64_t>();
  if (seed && model_.dropout() > 0) pass.dropout_keys = ops::dropout_keys(store_->device(), keys);
  if (towers_.empty() && batch.media.empty()) return embed(pass.tape, batch.tokens);
  for (const MediaItem& item : batch.media) tower(item.modality);
  const Features media = features({pass.tape, *store_, recomputes, pass.observer, keys}, batch);
  if (has_gated_fusion(model_)) pass.context = context_of(pass, batch, media, documents);
  return interleave(pass.tape, batch, media);
}

}  // namespace moiety
