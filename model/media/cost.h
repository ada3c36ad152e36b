// What the media of one sample cost, if each clip is as long as it may be.
#pragma once

#include "model/config/media_shape.h"

namespace moiety {

// The most that one sample holds. Those of a modality that the model does not take cost nothing.
struct ItemCounts {
  int64_t images = 1;
  int64_t clips = 1;

  void cover(ItemCounts other) {
    images = larger(images, other.images);
    clips = larger(clips, other.clips);
  }
};

struct MediaCost {
  struct Attention {
    Heads heads;
    int64_t length;  // the most queries or keys of an item
    int64_t items;
  };

  double flops = 0;  // going forward
  // Values that are kept until backward, if nothing is frozen: in all, and if blocks are
  // recomputed.
  double kept = 0, kept_recomputing = 0;
  double passing = 0;  // at the peak of one block, on top of those
  std::vector<Attention> attention;
  int64_t gated_items = 0, gated_features = 0;  // that gated fusion attends to
  double decoded = 0;  // values of one item of each modality, as the host holds them
};

MediaCost media_cost(const config::Model& model, ItemCounts items);

}  // namespace moiety
