#include "launcher/media/sound.h"

#include <sndfile.h>
#include <soxr.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>

#include "runtime/core/error.h"
#include "runtime/core/portable.h"

namespace moiety {
namespace {

constexpr int kHighestRate = 1'000'000;
// Full scale is 1, but some tools write floats on the scale of 32-bit integers.
constexpr float kLoudestSample = 1e10F;

struct SoundBytes {
  std::string_view bytes;
  int64_t place = 0;

  static SoundBytes& of(void* self) { return *static_cast<SoundBytes*>(self); }
  static sf_count_t size(void* self) { return std::ssize(of(self).bytes); }
  static sf_count_t tell(void* self) { return of(self).place; }
  static sf_count_t seek(sf_count_t offset, int whence, void* self) {
    const int64_t from = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? tell(self) : size(self);
    return of(self).place = from + std::clamp<int64_t>(offset, -from, size(self) - from);
  }
  static sf_count_t read(void* target, sf_count_t count, void* self) {
    const auto done = static_cast<int64_t>(
        of(self).bytes.copy(static_cast<char*>(target), larger(count, 0), tell(self)));
    of(self).place += done;
    return done;
  }
};

// libsndfile would take the part that is there for the whole.
void check_wav_is_whole(std::string_view file) {
  constexpr uint32_t kStreamed = 0x7fff0000;  // a writer to a pipe gives this size, or more
  constexpr size_t kHeader = 8;
  if (!file.starts_with("RIFF") || file.size() < kHeader) return;
  uint32_t size = 0;
  memcpy(&size, file.data() + 4, sizeof size);
  if (size < kStreamed && size > file.size()) {
    refuse("it is cut short: it has ", file.size(), " bytes of ", size + kHeader);
  }
}

using SoundFile = std::unique_ptr<SNDFILE, decltype(&sf_close)>;

SoundFile open_sound(SoundBytes& source, SF_INFO& info) {
  const std::string_view magic = source.bytes.substr(0, 4);
  if (magic != "RIFF" && magic != "RIFX" && magic != "RF64" && magic != "fLaC") {
    refuse("it is not a WAV or FLAC file");
  }
  check_wav_is_whole(source.bytes);
  SF_VIRTUAL_IO calls{SoundBytes::size, SoundBytes::seek, SoundBytes::read, nullptr,
                      SoundBytes::tell};
  static std::mutex opening;  // libsndfile keeps one error for all threads
  const std::lock_guard lock(opening);
  SoundFile file(sf_open_virtual(&calls, SFM_READ, &info, &source), sf_close);
  if (!file) refuse("it is a damaged sound file: ", sf_strerror(nullptr));
  if (info.samplerate > kHighestRate) {
    refuse("it has ", info.samplerate, " samples a second, and the most is ", kHighestRate);
  }
  return file;
}

std::vector<float> read_mono(SNDFILE* file, const SF_INFO& info, int64_t most) {
  constexpr int64_t kBlock = 4096;
  std::vector<float> block(kBlock * info.channels);
  std::vector<float> mono;
  while (std::ssize(mono) < most) {
    const int64_t count =
        sf_readf_float(file, block.data(), smaller(kBlock, most - std::ssize(mono)));
    if (sf_error(file) != 0) refuse("it is a damaged sound file: ", sf_strerror(file));
    if (count <= 0) break;
    for (int64_t frame = 0; frame < count; ++frame) {
      const float* first = &block[frame * info.channels];
      mono.push_back(std::accumulate(first, first + info.channels, 0.0F) /
                     static_cast<float>(info.channels));
      if (!(std::abs(mono.back()) <= kLoudestSample)) refuse("it has a sample of ", mono.back());
    }
  }
  if (info.frames != SF_COUNT_MAX && std::ssize(mono) < smaller(most, info.frames)) {
    refuse("it is cut short: it has ", mono.size(), " samples of ", info.frames);
  }
  if (mono.empty()) refuse("it has no samples");
  return mono;
}

std::vector<float> resampled(const std::vector<float>& samples, int64_t from, int64_t to) {
  std::vector<float> result(divide_up(std::ssize(samples) * to, from));
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  size_t written = 0;
  const soxr_error_t error = soxr_oneshot(static_cast<double>(from), static_cast<double>(to), 1,
                                          samples.data(), samples.size(), nullptr, result.data(),
                                          result.size(), &written, nullptr, &quality, nullptr);
  if (error != nullptr) refuse("it cannot be resampled from ", from, " Hz: ", error);
  return result;
}

}  // namespace

Sound decode_sound(std::string_view file, int64_t rate, int64_t most_samples) {
  SoundBytes source{file};
  SF_INFO info{};
  const SoundFile opened = open_sound(source, info);
  const int64_t most_stored = divide_up(most_samples * info.samplerate, rate);
  Sound sound{read_mono(opened.get(), info, most_stored + 1)};
  sound.goes_on = std::ssize(sound.samples) > most_stored;
  if (info.samplerate != rate) sound.samples = resampled(sound.samples, info.samplerate, rate);
  sound.samples.resize(smaller(std::ssize(sound.samples), most_samples));
  return sound;
}

}  // namespace moiety
