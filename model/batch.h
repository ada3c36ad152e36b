#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/base/portable.h"

namespace moiety {

// Fills a sample that is shorter than the rest.
inline constexpr int32_t kPadding = -1;

enum class Modality : uint8_t { kText, kImage, kAudio };
inline constexpr int kModalities = 3;
// As settings and metrics spell it.
const char* name_of(Modality modality);

// An image or a clip, as the model reads it.
struct MediaItem {
  Modality modality = Modality::kImage;
  Range rows;  // where it stands in its document; their tokens are 0, and no target predicts them
  // Normalised pixels [size, size, channels], or log-mel features [frames, bins].
  std::shared_ptr<const std::vector<float>> values;
  int64_t sounding_frames = 0;  // of a clip; the frames after these are silence that pads it
  bool augmented = false;       // if so, these values will not come again
};

// The most that one sample holds. Those of a modality that the model does not take cost nothing.
struct ItemCounts {
  int64_t images = 1;
  int64_t clips = 1;
  int64_t sides = 1;  // 2 for a pair, each of which may be a whole sequence length

  void cover(ItemCounts other) {
    images = larger(images, other.images);
    clips = larger(clips, other.clips);
    sides = larger(sides, other.sides);
  }
};

// A document that is a row of data, with what the classifier and the action head should answer.
struct Example {
  Range rows;
  Range prompt;               // the heads pool these rows, since later ones hold the answer
  int32_t label = -1;         // -1 if it has none
  std::vector<float> action;  // empty if it has none
  float weight = 1;           // of its losses
};

// Sequences laid end to end, on the host. It may be empty.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // kernels::kNone where there is no loss
  std::vector<int64_t> lengths;
  // Rows at which a document begins, in order. Attention and positions start again there, but the
  // routers' statistics are still those of whole sequences.
  std::vector<int64_t> breaks;
  std::vector<Range> answers;  // the rows whose targets make up each
  // Whether each sequence is two documents: a prompt with its chosen answer, and with its rejected.
  bool has_pairs = false;

  std::vector<MediaItem> media;      // in the order of their rows
  std::vector<Modality> modalities;  // of each row; empty if there is only text
  std::vector<Example> examples;     // in order; packed text has none
  std::vector<float> weights;        // of each row's loss; empty if all are 1
  // Each sequence's number in the endless training order, which no layout changes and no step
  // repeats. Empty outside training.
  std::vector<int64_t> samples;

  // A sample of n + 1 tokens gives n inputs and, shifted by one, their targets. Padding at its end
  // is left out, so it counts nowhere.
  void append(std::span<const int32_t> sample);
  // Adds a prompt and its answer to the last sequence, as a document with loss on the answer only.
  void pack_answer(std::span<const int32_t> row, int64_t prompt_length);
  // Adds a sequence. Both sides begin with the prompt.
  void append_pair(std::span<const int32_t> chosen, std::span<const int32_t> rejected,
                   int64_t prompt_length);
  // Adds the other's sequences after these.
  void extend(const Batch& other);

  // The ranges of rows within which tokens attend to each other.
  std::vector<Range> documents() const;
  int64_t target_count() const;
  // Of each sequence's tokens and targets. Runs store them, so they must not change.
  std::vector<uint64_t> sequence_hashes() const;
  // For dropout. A row's key depends on its sample and its place there, so not on the layout.
  std::vector<uint64_t> row_keys(uint64_t seed) const;
  // For multi-token prediction: only the tokens, targets and weights that stand so many places on
  // in each row's document. Past its end there is no target, and a token that is not known is 0.
  Batch ahead(int64_t places) const;

  // Some of the sequences, with all that belongs to them.
  Batch part(Range sequences) const;
  // The first half of the sequences and the rest.
  std::vector<Batch> halves() const;
};

}  // namespace moiety
