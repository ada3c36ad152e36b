// libsndfile reads MP3 through libmpg123 too, but it guesses the length of a file that gives none,
// and cuts the sound off there.
#include <mpg123.h>

#include "launcher/media/sound.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

class Mp3Decoder final : public SoundDecoder {
 public:
  explicit Mp3Decoder(std::string_view file) {
    if (!handle_) fail("cannot start the MP3 decoder");
    mpg123_handle* mp3 = handle_.get();
    check(mpg123_param(mp3, MPG123_ADD_FLAGS, MPG123_QUIET, 0));
    check(mpg123_param(mp3, MPG123_RESYNC_LIMIT, -1, 0));  // any padding may follow the sound
    check(mpg123_format_none(mp3));
    check(mpg123_format2(mp3, 0, MPG123_MONO | MPG123_STEREO, MPG123_ENC_FLOAT_32));
    check(mpg123_open_feed(mp3));
    check(mpg123_feed(mp3, reinterpret_cast<const unsigned char*>(file.data()), file.size()));
    long rate = 0;
    int encoding = 0;
    check(mpg123_getformat(mp3, &rate, &format_.channels, &encoding));
    format_.rate = rate;
    // The decoder does not know the file's size, so a length comes from a header and is no guess.
    if (const int64_t frames = mpg123_length(mp3); frames > 0) format_.frames = frames;
  }

  Format format() const override { return format_; }

  int64_t read(std::span<float> samples) override {
    size_t bytes = 0;
    const int status = mpg123_read(handle_.get(), samples.data(), samples.size_bytes(), &bytes);
    if (status != MPG123_DONE && status != MPG123_NEED_MORE) check(status);
    return static_cast<int64_t>(bytes / sizeof(float)) / format_.channels;
  }

 private:
  void check(int status) const {
    if (status == MPG123_OK) return;
    const char* cause = mpg123_strerror(handle_.get());
    if (status == MPG123_NEED_MORE) cause = "it has no whole frame";
    if (status == MPG123_NEW_FORMAT) cause = "its rate or channels change";
    refuse("it is a damaged MP3 file: ", cause);
  }

  std::unique_ptr<mpg123_handle, decltype(&mpg123_delete)> handle_{mpg123_new(nullptr, nullptr),
                                                                   mpg123_delete};
  Format format_;
};

}  // namespace

std::unique_ptr<SoundDecoder> open_mp3(std::string_view file) {
  return std::make_unique<Mp3Decoder>(file);
}

}  // namespace moiety
