#pragma once

#include <map>

#include "model/media/encoder.h"

namespace moiety {

// Keeps in the host's memory what encoders gave for items, while their weights cannot change.
// Nothing is evicted: passes come in random order, so no item is likelier than another.
class FeatureCache {
 public:
  // At most `most_at_once` items are encoded together.
  FeatureCache(int64_t bytes, int64_t most_at_once) : room_(bytes), most_at_once_(most_at_once) {}

  // What `encoder.forward` gives. The bits do not depend on what has been kept.
  Features encode(Tape& tape, const Pass& pass, const Encoder& encoder, const MediaItems& items);

 private:
  using Key = std::array<uint64_t, 2>;  // a hash of the item's values
  using Kept = std::map<Key, std::vector<std::byte>>;

  void forget(Kept& kept);
  int64_t group_size(const Pass& pass, const MediaShape& shape) const;

  int64_t room_, most_at_once_;
  std::map<const Encoder*, Kept> kept_;
};

}  // namespace moiety
