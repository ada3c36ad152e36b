#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace moiety {

struct Sound {
  std::vector<float> samples;  // the mean of the channels; at least one
  bool goes_on = false;        // whether the file has more
};

// The start of a WAV, FLAC, MP3 or Ogg file, resampled to `rate`. Errors call the file "it".
Sound decode_sound(std::string_view file, int64_t rate, int64_t most_samples);

// An open sound file. Errors call it "it".
class SoundDecoder {
 public:
  struct Format {
    int64_t rate = 0;
    int channels = 0;
    std::optional<int64_t> frames;  // if the file says
  };

  virtual ~SoundDecoder() = default;

  virtual Format format() const = 0;
  // Whole frames, each with a sample for each channel. Returns how many, and 0 at the end.
  virtual int64_t read(std::span<float> samples) = 0;
};

// WAV, FLAC or Ogg.
std::unique_ptr<SoundDecoder> open_with_sndfile(std::string_view file);
std::unique_ptr<SoundDecoder> open_mp3(std::string_view file);

}  // namespace moiety
