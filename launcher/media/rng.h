#pragma once

#include "runtime/base/random.h"

namespace moiety {

// Random values in turn, which a key fixes.
class Rng {
 public:
  explicit Rng(uint64_t key) : key_(key) {}

  double fraction() { return random_fraction(key_, draws_++); }
  double between(double low, double high) { return low + (high - low) * fraction(); }
  double within(double reach) { return between(-reach, reach); }
  // From 0 to `most`, both included.
  int64_t up_to(int64_t most) {
    return static_cast<int64_t>(fraction() * static_cast<double>(most + 1));
  }

 private:
  uint64_t key_;
  uint64_t draws_ = 0;
};

}  // namespace moiety
