#include "launcher/media/sound.h"

#include <soxr.h>

#include <cmath>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/portable.h"

namespace moiety {
namespace {

constexpr int kHighestRate = 1'000'000;
// Full scale is 1, but some tools write floats on the scale of 32-bit integers.
constexpr float kLoudestSample = 1e10F;

// Taggers put ID3v2 before files of any format, and may pad it with zeros that its size leaves out.
// That size has seven bits in each byte.
std::string_view without_id3_tags(std::string_view file) {
  constexpr size_t kHeader = 10;
  constexpr uint8_t kHasFooter = 0x10;
  for (size_t size = 0;;) {
    const size_t next = file.find_first_not_of('\0', size);
    if (next == std::string_view::npos) refuse("it has nothing but an ID3 tag or zeros");
    file.remove_prefix(next);
    if (!file.starts_with("ID3") || file.size() < kHeader) return file;
    size = 0;
    for (const char byte : file.substr(6, 4)) size = size * 128 + static_cast<uint8_t>(byte) % 128;
    size += (static_cast<uint8_t>(file[5]) & kHasFooter) != 0 ? 2 * kHeader : kHeader;
  }
}

std::unique_ptr<SoundDecoder> open_sound(std::string_view tagged) {
  const std::string_view file = without_id3_tags(tagged);
  for (const char* magic : {"RIFF", "RIFX", "RF64", "fLaC", "OggS"}) {
    if (file.starts_with(magic)) return open_with_sndfile(file);
  }
  // An MPEG frame starts with eleven set bits, and then a version and a layer that is not 0.
  const uint8_t second = file.size() > 1 ? static_cast<uint8_t>(file[1]) : 0;
  if (file.starts_with('\xff') && second >= 0xe0 && (second & 6U) != 0) return open_mp3(file);
  refuse("it is not a WAV, FLAC, MP3 or Ogg file");
}

std::vector<float> read_mono(SoundDecoder& decoder, int64_t most) {
  constexpr int64_t kBlock = 4096;
  const SoundDecoder::Format format = decoder.format();
  std::vector<float> block(kBlock * format.channels);
  std::vector<float> mono;
  while (std::ssize(mono) < most) {
    const int64_t wanted = smaller(kBlock, most - std::ssize(mono));
    const int64_t count = decoder.read(std::span(block).first(wanted * format.channels));
    if (count <= 0) break;
    for (int64_t frame = 0; frame < count; ++frame) {
      const float* first = &block[frame * format.channels];
      mono.push_back(std::accumulate(first, first + format.channels, 0.0F) /
                     static_cast<float>(format.channels));
      if (!(std::abs(mono.back()) <= kLoudestSample)) refuse("it has a sample of ", mono.back());
    }
  }
  if (format.frames && std::ssize(mono) < smaller(most, *format.frames)) {
    refuse("it is cut short: it has ", mono.size(), " samples of ", *format.frames);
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
  const std::unique_ptr<SoundDecoder> decoder = open_sound(file);
  const int64_t stored_rate = decoder->format().rate;
  if (stored_rate > kHighestRate) {
    refuse("it has ", stored_rate, " samples a second, and the most is ", kHighestRate);
  }
  const int64_t most_stored = divide_up(most_samples * stored_rate, rate);
  Sound sound{read_mono(*decoder, most_stored + 1)};
  sound.goes_on = std::ssize(sound.samples) > most_stored;
  if (stored_rate != rate) sound.samples = resampled(sound.samples, stored_rate, rate);
  sound.samples.resize(smaller(std::ssize(sound.samples), most_samples));
  return sound;
}

}  // namespace moiety
