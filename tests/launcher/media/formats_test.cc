// Which images and clips are read: all that have their pixels or samples, and no others.
#include <sndfile.h>

#include <cmath>

#include "launcher/media/raster.h"
#include "launcher/media/sound.h"
#include "tests/support/files.h"
#include "tests/support/media_files.h"

namespace moiety::test {
namespace {

using std::operator""s;

double speckles(int x, int y, int c) { return (x * x * 7 + y * y * y + c) % 11 / 10.0; }

Raster raster_of(const std::string& file) { return decode_image(file, {100}); }

std::string inserted(std::string file, const char* before, const std::string& bytes) {
  return file.insert(file.rfind(before), bytes);
}

std::string with_unknown_version(std::string jpeg) {
  jpeg[jpeg.find("JFIF") + 5] = 7;
  return jpeg;
}

TEST(ImageFormats, FaultsOfAJpegThatLoseNoPixelsArePassedOver) {
  const std::string file = with_orientation(jpeg_file(30, 30, 3, speckles), 6);
  for (const std::string& odd :
       {with_unknown_version(file), inserted(file, "\xff\xc0", "stray"), file + "trailer",
        file.substr(0, 2) + "\0\0"s + file.substr(2),
        inserted(file, "\xff\xd9", std::string(40, '\0')), file.substr(0, file.size() - 2)}) {
    EXPECT_EQ(raster_of(odd).bytes, raster_of(file).bytes);
    EXPECT_EQ(raster_of(odd).orientation, 6);
  }
}

TEST(ImageFormats, AJpegThatLacksPixelsIsRefusedWhateverElseIsOdd) {
  for (const bool progressive : {false, true}) {
    const std::string whole = jpeg_file(16, 16, 3, speckles, progressive);
    for (const std::string& file : {whole, with_unknown_version(whole)}) {
      EXPECT_EQ(raster_of(file).width, 16);
      for (size_t size = 2; size < file.size() - 2; ++size) {
        EXPECT_THAT([&] { raster_of(file.substr(0, size)); }, is_refused_with("damaged JPEG"))
            << size;
      }
      EXPECT_THAT([&] { raster_of(file.substr(0, file.size() - 12) + "\xff\xd9"); },
                  is_refused_with("premature end"));
    }
  }
}

TEST(ImageFormats, APngNeedsAllItsPixelsButNotItsEnd) {
  const std::string file = png_file(9, 9, 3, speckles);
  const size_t end = file.size() - 12;
  EXPECT_EQ(raster_of(file.substr(0, end)).bytes, raster_of(file).bytes);
  EXPECT_EQ(raster_of(file.substr(0, end) + "something else").bytes, raster_of(file).bytes);
  for (size_t size = 4; size < end; ++size) {
    EXPECT_THAT([&] { raster_of(file.substr(0, size)); }, is_refused_with("damaged PNG")) << size;
  }
}

TEST(ImageFormats, AWebpGivesItsPixelsAlphaAndOrientation) {
  const auto paint = [](int x, int y, int c) { return c == 3 ? 0.2 + 0.1 * x : speckles(x, y, c); };
  const std::string file = webp_file(7, 5, paint);
  EXPECT_EQ(raster_of(file).bytes, raster_of(png_file(7, 5, 4, paint)).bytes);
  EXPECT_EQ(raster_of(file).width, 7);
  for (size_t size = 12; size < file.size(); ++size) {
    EXPECT_THAT([&] { raster_of(file.substr(0, size)); }, is_refused_with("cut short")) << size;
  }
  EXPECT_THAT([&] { decode_image(file, {30e-6}); }, is_refused_with("7 by 5 pixels"));

  // The extended format: flags for alpha and EXIF, the size less 1, the image, and the tags.
  const std::string tags = with_orientation("..", 8).substr(12);
  const std::string chunks = "WEBPVP8X\x0a\0\0\0\x18\0\0\0\x06\0\0\x04\0\0"s + file.substr(12) +
                             "EXIF" + bytes_of(std::vector<uint32_t>(1, tags.size())) + tags;
  const Raster turned =
      raster_of("RIFF" + bytes_of(std::vector<uint32_t>(1, chunks.size())) + chunks);
  EXPECT_EQ(turned.bytes, raster_of(file).bytes);
  EXPECT_EQ(turned.orientation, 8);
}

constexpr int kFlac = SF_FORMAT_FLAC | SF_FORMAT_PCM_16;
constexpr int kMp3 = SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III;
constexpr int kVorbis = SF_FORMAT_OGG | SF_FORMAT_VORBIS;
constexpr int kOpus = SF_FORMAT_OGG | SF_FORMAT_OPUS;

std::vector<float> samples_of(const std::string& file) {
  return decode_sound(file, 16000, 1 << 20).samples;
}

TEST(SoundFormats, LossyOnesGiveTheSameToneOfTheSameLength) {
  const std::vector<float> exact = samples_of(tone_file(440, 0.5));
  for (const int format : {kMp3, kVorbis, kOpus}) {
    for (const auto& [rate, channels] : {std::pair{16000, 1}, {48000, 2}}) {
      const std::vector<float> lossy = samples_of(tone_file(440, 0.5, rate, channels, format));
      ASSERT_EQ(lossy.size(), exact.size()) << format;
      double squares = 0;
      for (size_t i = 0; i < exact.size(); ++i) squares += std::pow(lossy[i] - exact[i], 2);
      EXPECT_LT(std::sqrt(squares / 8000), 0.02) << format;  // the tone's own is 0.14
    }
  }
}

TEST(SoundFormats, TagsBeforeAndAfterMakeNoDifference) {
  const std::string front = "ID3\x03\0\0\0\0\x01\x02"s + std::string(130, '\0');
  const std::string back = "TAG" + std::string(125, ' ');
  for (const int format : {0, kFlac, kMp3, kVorbis}) {
    const std::string file = tone_file(440, 0.3, 16000, 1, format);
    for (const std::string& tagged : {front + file, file + back, front + front + file + back}) {
      EXPECT_EQ(samples_of(tagged), samples_of(file)) << format;
    }
  }
  EXPECT_THAT([&] { samples_of(front); }, is_refused_with("nothing but an ID3 tag"));
  const std::string mp3 = tone_file(440, 0.3, 16000, 1, kMp3);
  const std::string zeros(3000, '\0');
  EXPECT_EQ(samples_of(zeros + mp3 + zeros), samples_of(mp3));
}

TEST(SoundFormats, AnMp3ThatGivesNoLengthIsReadToItsEnd) {
  std::string file = tone_file(440, 1, 44100, 1, kMp3);
  file.replace(file.find("Xing"), 4, 4, '\0');
  // The header's frame is now silence, and the encoder's padding stays.
  EXPECT_THAT(samples_of(file).size(), testing::AllOf(testing::Gt(16000), testing::Lt(17500)));
}

TEST(SoundFormats, LossyOnesThatAreCutShortOrJoinedAreRefused) {
  for (const int format : {kMp3, kVorbis, kOpus}) {
    const std::string file = tone_file(440, 1, 16000, 1, format);
    for (const size_t size : {size_t{10}, file.size() / 2, file.size() * 9 / 10}) {
      EXPECT_THAT([&] { samples_of(file.substr(0, size)); }, is_refused_with("it is ")) << format;
    }
    if (format == kMp3) continue;
    EXPECT_THAT([&] { samples_of(file + file); }, is_refused_with("several streams"));
  }
}

}  // namespace
}  // namespace moiety::test
