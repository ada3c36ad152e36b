#pragma once

#include "launcher/media/plane.h"
#include "model/config/media.pb.h"

namespace moiety {

struct Spectrogram {
  Plane frames;      // a row of bins for each frame whose window reaches the sound
  int64_t sounding;  // how many of the first frames have their middle within the sound
  float silence;     // the value in all later frames

  // [count, bins]
  std::vector<float> first_frames(int64_t count) const;
};

// What a change of one decibel adds to the features.
inline constexpr float kFeaturePerDecibel = 0.025F;

// Whisper's features, for any rate, window and number of bins.
class LogMel {
 public:
  explicit LogMel(const config::Audio& format);

  int64_t most_samples() const { return max_frames_ * hop_; }
  // As if silence padded the samples to that many.
  Spectrogram of(std::span<const float> samples) const;

 private:
  // A triangle over the frequencies from `first`.
  struct Band {
    int64_t first = 0;
    std::vector<double> weights;
  };

  int64_t hop_;
  int64_t max_frames_;
  std::vector<double> window_;
  std::vector<Band> bands_;
};

}  // namespace moiety
