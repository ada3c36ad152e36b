// From the bytes of an image or a clip to what a model reads.
#include <sndfile.h>

#include <cmath>
#include <set>

#include "launcher/media/reader.h"
#include "tests/support/files.h"
#include "tests/support/media_files.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::Pointwise;
using Settings = std::vector<std::string>;
using Floats = std::vector<float>;

MediaItem decoded_item(Modality modality, const std::string& bytes, Settings settings,
                       std::optional<uint64_t> key = std::nullopt) {
  settings.insert(settings.begin(),
                  {"model.image.fusion=NATIVE", "model.image.size=4", "model.image.patch=2",
                   "model.image.mean=0", "model.image.deviation=1", "model.audio.fusion=NATIVE",
                   "model.audio.max_frames=20"});
  const config::Run run = small_run(settings);
  return MediaReader(run.model(), run.data().media(), run.data().augment())
      .read({modality, "file", bytes}, key);
}

Floats pixels_of(const std::string& bytes, const Settings& settings = {},
                 std::optional<uint64_t> key = std::nullopt) {
  return *decoded_item(Modality::kImage, bytes, settings, key).values;
}

Floats features_of(const std::string& bytes, const Settings& settings = {},
                   std::optional<uint64_t> key = std::nullopt) {
  return *decoded_item(Modality::kAudio, bytes, settings, key).values;
}

Floats painted(const Paint& paint, int channels = 3) {
  Floats values;
  for (int index = 0; index < 16 * channels; ++index) {
    values.push_back(
        static_cast<float>(paint(index / channels % 4, index / channels / 4, index % channels)));
  }
  return values;
}

double ramp(int x, int y, int channel) { return (x + 4 * y + 16 * channel) / 51.0; }

TEST(Images, EveryFormatGivesItsPixels) {
  for (const std::string& file :
       {pnm_file(4, 4, 3, ramp), pnm_file(4, 4, 3, ramp, 51), pnm_file(4, 4, 3, ramp, 1020),
        png_file(4, 4, 3, ramp), png_file(4, 4, 3, ramp, 16)}) {
    EXPECT_THAT(pixels_of(file), Pointwise(FloatNear(1e-6), painted(ramp)));
  }
  EXPECT_THAT(pixels_of(jpeg_file(4, 4, 3, ramp)), Pointwise(FloatNear(0.02), painted(ramp)));
  const auto inks = [](int x, int y, int c) { return c == 3 ? 1 : ramp(x, y, c); };
  EXPECT_THAT(pixels_of(jpeg_file(4, 4, 4, inks)), Pointwise(FloatNear(0.02), painted(ramp)));
  EXPECT_THAT(pixels_of("P2 # a comment\r\n1 1\r\n#another\r\n1000\r\n 250\r\n"),
              Each(FloatNear(0.25, 1e-6)));
  EXPECT_THAT(pixels_of("P5\r\n1 1\r\n255\r\n3"), Each(FloatNear(0.2, 1e-6)));
  // The low byte of 16 bits counts.
  EXPECT_THAT(pixels_of(png_file(
                  1, 1, 1, [](int, int, int) { return 0.001; }, 16)),
              Each(FloatNear(0.001, 1e-5)));
}

TEST(Images, ChannelsAreConvertedAndAlphaShowsWhite) {
  const auto grey = [](int x, int y, int) { return ramp(x, y, 0); };
  EXPECT_THAT(pixels_of(png_file(4, 4, 1, grey)), Pointwise(FloatNear(1e-6), painted(grey)));
  const auto luma = [](int x, int y, int) { return ramp(x, y, 0) + (0.587 + 0.228) * 16 / 51; };
  EXPECT_THAT(pixels_of(png_file(4, 4, 3, ramp), {"model.image.channels=1"}),
              Pointwise(FloatNear(1e-6), painted(luma, 1)));
  for (const int channels : {2, 4}) {
    const auto faint_black = [&](int, int, int c) { return c == channels - 1 ? 0.2 : 0; };
    EXPECT_THAT(pixels_of(png_file(3, 5, channels, faint_black)), Each(FloatNear(0.8, 1e-6)));
  }
  EXPECT_THAT(pixels_of("P3 1 1 4 1 1 1", {"model.image.mean=0.5", "model.image.deviation=0.125"}),
              Each(FloatNear(-2, 1e-5)));
}

TEST(Images, ExifOrientationTurnsThemUpright) {
  const auto upright = [](int x, int y, int) { return ramp(x, y, 0) * 3; };
  // Where the standard puts a stored pixel, for each orientation.
  const auto shown_at = [](int x, int y, int orientation) {
    return std::array<std::pair<int, int>, 8>{{{x, y},
                                               {3 - x, y},
                                               {3 - x, 3 - y},
                                               {x, 3 - y},
                                               {y, x},
                                               {3 - y, x},
                                               {3 - y, 3 - x},
                                               {y, 3 - x}}}
        .at(orientation - 1);
  };
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const std::string file = jpeg_file(4, 4, 1, [&](int x, int y, int) {
      const auto [across, down] = shown_at(x, y, orientation);
      return upright(across, down, 0);
    });
    EXPECT_THAT(pixels_of(with_orientation(file, orientation)),
                Pointwise(FloatNear(0.01), painted(upright)))
        << orientation;
  }
}

TEST(Images, ShrinkingAveragesAndCroppingKeepsTheCentre) {
  const auto stripes = [](int x, int, int) { return x % 3 == 0 ? 0.9 : 0; };
  EXPECT_THAT(pixels_of(png_file(120, 7, 1, stripes)), Each(FloatNear(0.3, 0.02)));
  EXPECT_THAT(pixels_of(jpeg_file(301, 203, 1, stripes)), Each(FloatNear(0.3, 0.02)));
  EXPECT_THAT(pixels_of(jpeg_file(312, 208, 1, stripes)), Each(FloatNear(0.3, 0.02)));
  const auto framed = [](int x, int y, int c) { return x < 3 || x > 6 ? 1 : ramp(x - 3, y, c); };
  EXPECT_THAT(pixels_of(png_file(10, 4, 3, framed), {"model.image.resize=CROP"}),
              Pointwise(FloatNear(1e-6), painted(ramp)));
}

// The values are Pillow's. It cuts its filter off at the border, where zimg mirrors the image.
TEST(Images, ResizingMatchesPillowAwayFromTheBorder) {
  const std::string file = png_file(50, 37, 1, [](int x, int y, int) {
    const int level = ((x * x * 7 + y * y * y) % 11 * 23 + x * y / 8) % 256;
    return level / 255.0;
  });
  const auto fourth_row = [&](const char* resize) {
    const Floats all = pixels_of(file, {"model.image.size=8", "model.image.channels=1", resize});
    return Floats(all.begin() + 25, all.begin() + 31);
  };
  EXPECT_THAT(
      fourth_row("model.image.resize=STRETCH"),
      Pointwise(FloatNear(1e-5), {0.467813, 0.484606, 0.474624, 0.514245, 0.487274, 0.533183}));
  EXPECT_THAT(
      fourth_row("model.image.resize=CROP"),
      Pointwise(FloatNear(1e-5), {0.431272, 0.513636, 0.446683, 0.527128, 0.471672, 0.524659}));
}

TEST(Images, DamagedAndOversizedFilesAreRefused) {
  const auto noise = [](int x, int y, int c) { return (x * x * 7 + y * y * y + c) % 11 / 10.0; };
  for (const std::string& file :
       {pnm_file(30, 30, 3, noise), png_file(30, 30, 3, noise), jpeg_file(30, 30, 3, noise)}) {
    for (const size_t size : {size_t{5}, file.size() / 2, file.size() - 14}) {
      EXPECT_THAT([&] { pixels_of(file.substr(0, size)); }, is_refused_with("file: it "));
    }
    EXPECT_THAT([&] { pixels_of(file, {"data.media.max_megapixels=0.0008"}); },
                is_refused_with("30 by 30 pixels"));
  }
  std::string flipped = png_file(30, 30, 3, noise);
  flipped[100] ^= 1;
  EXPECT_THAT([&] { pixels_of(flipped); }, is_refused_with("damaged PNG"));
  EXPECT_THAT([] { pixels_of("P5 2000000000 2000000000 255 "); }, is_refused_with("megapixels"));
  EXPECT_THAT([] { pixels_of("P5 1 1 9 z"); }, is_refused_with("above its maximum"));
  EXPECT_THAT([] { pixels_of("<html>"); }, is_refused_with("not a JPEG"));
  EXPECT_THAT([] { pixels_of(std::string(1 << 21, 'P'), {"data.media.max_file_mib=1"}); },
              is_refused_with("max_file_mib"));
}

TEST(Images, EachAugmentationDependsOnItsKeyAlone) {
  const std::string file =
      png_file(8, 8, 3, [](int x, int y, int c) { return ramp(x / 2, y / 2, c); });
  EXPECT_EQ(pixels_of(file, {}, 1), pixels_of(file));
  for (const char* setting : {"crop=0.3", "shift=0.25", "flip=true", "brightness=0.3",
                              "contrast=0.3", "saturation=0.3", "hue=0.3"}) {
    const Settings settings{concat("data.augment.image.", setting)};
    EXPECT_EQ(pixels_of(file, settings), pixels_of(file)) << setting;
    EXPECT_EQ(pixels_of(file, settings, 5), pixels_of(file, settings, 5)) << setting;
    std::set<Floats> seen;
    for (uint64_t key = 0; key < 6; ++key) seen.insert(pixels_of(file, settings, key));
    EXPECT_GT(seen.size(), 1) << setting;
    for (const Floats& pixels : seen) EXPECT_THAT(pixels, Each(FloatNear(0.5, 0.5))) << setting;
  }
  const Settings colors{"data.augment.image.hue=0.5", "data.augment.image.saturation=1"};
  EXPECT_THAT(pixels_of("P2 1 1 4 1", colors, 1), Each(FloatNear(0.25, 1e-6)));
}

// The values are those of WhisperFeatureExtractor in transformers, with max_length=3200.
TEST(Clips, FeaturesAreWhispers) {
  Floats chirp;
  for (int t = 0; t < 3150; ++t) {
    chirp.push_back(static_cast<float>(0.3 * std::sin(t * t * 4e-4) + 0.1 * std::sin(t * 0.05)));
  }
  config::Audio format;
  format.set_max_frames(20);
  const Spectrogram clip = LogMel(format).of(chirp);
  for (const auto& [frame, bin, value] : {std::tuple{0, 0, 1.237257},
                                          {0, 20, 0.123848},
                                          {1, 3, 1.178749},
                                          {4, 36, 1.065415},
                                          {9, 60, -0.463055},
                                          {10, 20, -0.747817},
                                          {19, 2, 1.064035},
                                          {19, 40, 0.055395},
                                          {19, 79, -0.055721}}) {
    EXPECT_NEAR(clip.frames.row(frame)[bin], value, 2e-5) << frame << " " << bin;
  }
}

TEST(Clips, RateChannelsAndFormatMakeNoDifference) {
  const auto middle_frame = [](const std::string& file) {
    const Floats all = features_of(file);
    EXPECT_EQ(all.size(), 10 * 80);
    Floats frame(all.begin() + 5 * 80, all.begin() + 6 * 80);
    for (float& value : frame) value = std::max(value, 0.0F);  // below is the noise of rounding
    return frame;
  };
  const Floats expected = middle_frame(tone_file(1000, 0.1));
  // 1 kHz is 15 mels, and bin b has its peak at (b + 1) · 45.2 / 81.
  EXPECT_EQ(std::ranges::max_element(expected) - expected.begin(), 26);
  for (const std::string& file :
       {tone_file(1000, 0.1, 8000), tone_file(1000, 0.1, 44100, 2),
        tone_file(1000, 0.1, 48000, 3, SF_FORMAT_FLAC | SF_FORMAT_PCM_24),
        tone_file(1000, 0.1, 22050, 1, SF_FORMAT_WAV | SF_FORMAT_FLOAT)}) {
    EXPECT_THAT(middle_frame(file), Pointwise(FloatNear(2e-3), expected));
  }
}

TEST(Clips, PaddingIsSilenceEightyDecibelsBelowThePeak) {
  const std::string file = tone_file(440, 0.101);
  const MediaItem item = decoded_item(Modality::kAudio, file, {"model.audio.pad=true"});
  EXPECT_EQ(item.sounding_frames, 11);
  EXPECT_EQ(item.rows.size(), 6);
  const Floats& all = *item.values;
  ASSERT_EQ(all.size(), 20 * 80);
  EXPECT_EQ(Floats(all.begin(), all.begin() + 11 * 80), features_of(file));
  EXPECT_THAT(Floats(all.begin() + 12 * 80, all.end()),
              Each(FloatNear(std::ranges::max(all) - 2, 1e-6)));
}

TEST(Clips, DamagedAndLongOnesAreRefused) {
  for (const int format : {0, SF_FORMAT_FLAC | SF_FORMAT_PCM_16}) {
    const std::string file = tone_file(440, 0.2, 44100, 1, format);
    EXPECT_EQ(features_of(file).size(), 20 * 80);
    for (const size_t size : {size_t{10}, file.size() / 2, file.size() - 20}) {
      EXPECT_THAT([&] { features_of(file.substr(0, size)); }, is_refused_with("file: it "));
    }
  }
  EXPECT_THAT([] { features_of(tone_file(440, 0)); }, is_refused_with("no samples"));
  EXPECT_THAT([] { features_of(tone_file(NAN, 0.1, 8000, 1, SF_FORMAT_WAV | SF_FORMAT_FLOAT)); },
              is_refused_with("nan"));
  EXPECT_THAT([] { features_of("P5 1 1 255 a"); }, is_refused_with("not a WAV, FLAC"));
  EXPECT_THAT([] { features_of(tone_file(440, 0.21)); }, is_refused_with("cut_long_clips"));
  EXPECT_EQ(features_of(tone_file(440, 0.21), {"data.media.cut_long_clips=true"}),
            features_of(tone_file(440, 0.2)));
}

TEST(Clips, EachAugmentationDependsOnItsKeyAloneAndKeepsWithinTheModel) {
  const std::string file = tone_file(440, 0.17);
  EXPECT_EQ(features_of(file, {}, 1), features_of(file));
  for (const char* setting :
       {"delay_frames=50", "gain_db=6", "stretch=0.5", "mask_frames=99", "mask_bins=99"}) {
    const Settings settings{concat("data.augment.audio.", setting)};
    EXPECT_EQ(features_of(file, settings, 5), features_of(file, settings, 5)) << setting;
    std::set<Floats> seen;
    for (uint64_t key = 0; key < 4; ++key) seen.insert(features_of(file, settings, key));
    EXPECT_GT(seen.size(), 1) << setting;
    for (const Floats& features : seen) EXPECT_LE(features.size(), 20 * 80) << setting;
  }
}

}  // namespace
}  // namespace moiety::test
