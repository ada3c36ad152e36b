#include <sndfile.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "launcher/media/sound.h"
#include "runtime/base/error.h"
#include "runtime/base/portable.h"

namespace moiety {
namespace {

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

// libsndfile would stop silently at a page that is cut short or that begins another stream.
void check_ogg_is_whole(std::string_view rest) {
  constexpr size_t kHeader = 27;  // its last byte counts the lengths that follow
  constexpr uint8_t kLastPage = 4;
  bool has_ended = false;
  while (rest.starts_with("OggS")) {
    if (has_ended) refuse("it is an Ogg file with several streams");
    if (rest.size() < kHeader) refuse("it is cut short");
    const size_t lengths = static_cast<uint8_t>(rest[kHeader - 1]);
    size_t size = kHeader + lengths;
    for (const char length : rest.substr(kHeader, lengths)) size += static_cast<uint8_t>(length);
    if (size > rest.size()) refuse("it is cut short");
    has_ended = (static_cast<uint8_t>(rest[5]) & kLastPage) != 0;
    rest.remove_prefix(size);
  }
}

class SndfileDecoder final : public SoundDecoder {
 public:
  explicit SndfileDecoder(std::string_view file) : source_{file} {
    check_wav_is_whole(file);
    check_ogg_is_whole(file);
    SF_VIRTUAL_IO calls{SoundBytes::size, SoundBytes::seek, SoundBytes::read, nullptr,
                        SoundBytes::tell};
    static std::mutex opening;  // libsndfile keeps one error for all threads
    const std::lock_guard lock(opening);
    file_.reset(sf_open_virtual(&calls, SFM_READ, &info_, &source_));
    if (!file_) refuse("it is a damaged sound file: ", sf_strerror(nullptr));
  }

  Format format() const override {
    Format format{info_.samplerate, info_.channels, std::nullopt};
    if (info_.frames != SF_COUNT_MAX) format.frames = info_.frames;
    return format;
  }

  // It stops at the last frame, since the FLAC decoder would stumble over a tag that follows.
  int64_t read(std::span<float> samples) override {
    const int64_t wanted = smaller(std::ssize(samples) / info_.channels, info_.frames - done_);
    if (wanted <= 0) return 0;
    const int64_t count = sf_readf_float(file_.get(), samples.data(), wanted);
    if (sf_error(file_.get()) != 0) {
      refuse("it is a damaged sound file: ", sf_strerror(file_.get()));
    }
    done_ += count;
    return count;
  }

 private:
  SoundBytes source_;
  SF_INFO info_{};
  std::unique_ptr<SNDFILE, decltype(&sf_close)> file_{nullptr, sf_close};
  int64_t done_ = 0;
};

}  // namespace

std::unique_ptr<SoundDecoder> open_with_sndfile(std::string_view file) {
  return std::make_unique<SndfileDecoder>(file);
}

}  // namespace moiety
