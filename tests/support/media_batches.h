// Small multimodal models, and batches of random media for them.
#pragma once

#include "model/config/media_shape.h"
#include "runtime/base/random.h"
#include "tests/support/ranks_fixture.h"

namespace moiety::test {

inline config::Run media_run(const char* images, const char* audio, const Settings& more = {}) {
  Settings settings{
      concat("model.image.fusion=", images), "model.image.size=6", "model.image.patch=2",
      concat("model.audio.fusion=", audio),  "model.audio.bins=5", "model.audio.max_frames=11"};
  for (const char* medium : {"model.image.", "model.audio."}) {
    for (const char* setting : {"encoder.width=10", "encoder.layers=1", "encoder.heads=2",
                                "encoder.inner_width=7", "connector.queries=3"}) {
      settings.push_back(concat(medium, setting));
    }
  }
  settings.insert(settings.end(), more.begin(), more.end());
  return small_run(settings);
}

// Between them these use every setting of the multimodal parts.
inline std::vector<config::Run> media_runs(const Settings& more = {}) {
  const auto with = [&](Settings settings) {
    settings.insert(settings.end(), more.begin(), more.end());
    return settings;
  };
  return {
      media_run(
          "EARLY", "GATED",
          with({"model.image.encoder.stem=true", "model.image.connector.pool_to=4",
                "model.image.connector.scale=0.7", "model.image.encoder.dropout=0.2",
                "model.audio.pad=true", "model.audio.encoder.activation=MIXED",
                "model.cross_attention.initial_gate=0.5", "model.attention.modality_bias=true",
                "model.norm.placement=POST", "model.dropout=0.1"})),
      media_run("QUERY", "NATIVE",
                with({"model.audio.connector.norm=true", "model.audio.connector.projector_layers=2",
                      "model.norm.kind=LAYER", "model.norm.placement=SANDWICH",
                      "model.norm.modality_offsets=true", "model.activation=MIXED",
                      "model.experts.shared_width=5", "model.dense.layers=1",
                      "model.heads.classes=4", "model.heads.actions=2"})),
      media_run(
          "GATED", "GATED",
          with({"model.audio.encoder.stem=true", "model.audio.connector.pool_to=3",
                "model.cross_attention.initial_gate=1", "model.cross_attention.every=2",
                "model.layers=3", "model.norm.placement=SANDWICH", "model.norm.shared=true"}))};
}

// One sequence. In `layout`, 'i' is an image, 'a' a clip and any other letter a token. Its last two
// rows are an answer. The seed decides all values.
inline Batch media_row(const config::Model& model, std::string_view layout, uint64_t seed) {
  Batch batch;
  uint64_t draws = 0;
  const auto below = [&](int64_t end) {
    return static_cast<int32_t>(random_bits(seed, draws++) % end);
  };
  for (const char letter : layout) {
    if (letter != 'i' && letter != 'a') {
      batch.tokens.push_back(below(model.vocabulary()));
      batch.modalities.push_back(Modality::kText);
      continue;
    }
    const MediaShape shape(model, letter == 'i' ? Modality::kImage : Modality::kAudio);
    const int64_t frames = 1 + below(model.audio().max_frames());
    const Row values = reference::random_values(108, random_bits(seed, draws++));
    const Range rows{std::ssize(batch.tokens), std::ssize(batch.tokens) + shape.rows(frames)};
    batch.media.push_back({shape.modality(), rows,
                           std::make_shared<std::vector<float>>(values.begin(), values.end()),
                           frames});
    batch.tokens.resize(rows.end);
    batch.modalities.resize(rows.end, shape.modality_of_rows());
  }
  const int64_t rows = std::ssize(batch.tokens);
  batch.targets.assign(rows - 3, -1);
  while (std::ssize(batch.targets) < rows) batch.targets.push_back(below(model.vocabulary()));
  batch.lengths = {rows};
  batch.samples = {static_cast<int64_t>(seed)};
  batch.examples = {{{0, rows}, {0, rows - 2}, -1, {}}};
  if (model.heads().classes() > 0) batch.examples[0].label = below(model.heads().classes());
  if (model.heads().actions() > 0 && seed % 2 == 0) batch.examples[0].action = {0.5F, -1.0F};
  return batch;
}

inline Batch media_batch(const config::Model& model, const Settings& layouts) {
  Batch batch;
  for (size_t row = 0; row < layouts.size(); ++row)
    batch.extend(media_row(model, layouts[row], row));
  return batch;
}

// Moves every parameter off the zeros and ones where mistakes would hide.
inline void unsettle(const Rig& rig) {
  for (const Parameter& parameter : rig.model.store.all()) {
    if (parameter.deviation != 0 || !parameter.trained) continue;
    rig.set(parameter.name,
            reference::add(Row(parameter.size(), parameter.constant),
                           reference::random_values(parameter.size(), parameter.index, 0.2)));
  }
}

}  // namespace moiety::test
