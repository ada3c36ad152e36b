#include "launcher/media/augment.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "launcher/media/rng.h"

namespace moiety {
namespace {

// A random crop, with an aspect ratio between 3:4 and 4:3.
Region random_region(double side, double least_area, Rng& rng) {
  const double area = rng.between(least_area, 1);
  const double aspect = std::exp(rng.within(std::min(std::log(4.0 / 3), -std::log(area))));
  const double width = side * std::min(1.0, std::sqrt(area * aspect));
  const double height = side * std::min(1.0, std::sqrt(area / aspect));
  return {rng.between(0, side - width), rng.between(0, side - height), width, height};
}

void move_picture(Picture& picture, const config::Augment::Image& settings, Rng& rng) {
  const int64_t side = picture.front().width();
  const int64_t reach = std::lround(settings.shift() * static_cast<double>(side));
  const int64_t right = rng.up_to(2 * reach) - reach;
  const int64_t down = rng.up_to(2 * reach) - reach;
  const bool mirrors = settings.flip() && rng.fraction() < 0.5;
  if (right == 0 && down == 0 && !mirrors) return;
  for (Plane& plane : picture) {
    const Plane before = plane;
    for (int64_t y = 0; y < side; ++y) {
      const auto from = before.row(std::clamp<int64_t>(y - down, 0, side - 1));
      const auto to = plane.row(y);
      for (int64_t x = 0; x < side; ++x) {
        to[mirrors ? side - 1 - x : x] = from[std::clamp<int64_t>(x - right, 0, side - 1)];
      }
    }
  }
}

void scale_about(Picture& picture, float middle, double factor) {
  for (Plane& plane : picture) {
    plane.each_value([&](float& value) {
      value = std::clamp(middle + static_cast<float>(factor) * (value - middle), 0.0F, 1.0F);
    });
  }
}

float mean_luma(const Picture& picture) {
  if (picture.size() == 1) return picture[0].mean();
  return kLuma[0] * picture[0].mean() + kLuma[1] * picture[1].mean() + kLuma[2] * picture[2].mean();
}

// Turns each colour about the axis of greys, and scales its distance from its own grey.
void recolor(Picture& picture, double turn, double saturation) {
  const auto cosine = static_cast<float>(std::cos(2 * std::numbers::pi * turn));
  const auto sine = static_cast<float>(std::sin(2 * std::numbers::pi * turn) / std::sqrt(3.0));
  for (int64_t y = 0; y < picture[0].height(); ++y) {
    const std::array rows{picture[0].row(y), picture[1].row(y), picture[2].row(y)};
    for (size_t x = 0; x < rows[0].size(); ++x) {
      const float mean = (rows[0][x] + rows[1][x] + rows[2][x]) / 3;
      std::array<float, 3> color{};
      float grey = 0;
      for (size_t c = 0; c < 3; ++c) {
        color[c] = mean + cosine * (rows[c][x] - mean) +
                   sine * (rows[(c + 2) % 3][x] - rows[(c + 1) % 3][x]);
        grey += kLuma[c] * color[c];
      }
      for (size_t c = 0; c < 3; ++c) {
        rows[c][x] =
            std::clamp(grey + static_cast<float>(saturation) * (color[c] - grey), 0.0F, 1.0F);
      }
    }
  }
}

void stretch_clip(Spectrogram& clip, double factor, int64_t max_frames) {
  const int64_t count =
      std::clamp<int64_t>(std::lround(factor * static_cast<double>(clip.sounding)), 1, max_frames);
  Region sound = clip.frames.whole();
  sound.height = static_cast<double>(clip.sounding);
  clip.frames = clip.frames.resized(sound, clip.frames.width(), count, Filter::kBilinear);
  clip.sounding = count;
}

void delay_clip(Spectrogram& clip, int64_t delay) {
  Plane later(clip.frames.width(), clip.frames.height() + delay);
  later.each_value([&](float& value) { value = clip.silence; });
  for (int64_t frame = 0; frame < clip.frames.height(); ++frame) {
    std::ranges::copy(clip.frames.row(frame), later.row(frame + delay).begin());
  }
  clip.frames = std::move(later);
  clip.sounding += delay;
}

// Within 0..count, and at most half of it.
Range random_range(int64_t count, int64_t longest, Rng& rng) {
  const int64_t length = rng.up_to(smaller(longest, count / 2));
  const int64_t first = rng.up_to(count - length);
  return {first, first + length};
}

// SpecAugment's masks: one range of frames and one of bins.
void mask_clip(Spectrogram& clip, const config::Augment::Audio& settings, Rng& rng) {
  const Range frames = random_range(clip.sounding, settings.mask_frames(), rng);
  const Range bins = random_range(clip.frames.width(), settings.mask_bins(), rng);
  const float mean = clip.frames.mean();
  for (int64_t frame = 0; frame < clip.sounding; ++frame) {
    const auto row = clip.frames.row(frame);
    const bool whole = frames.begin <= frame && frame < frames.end;
    std::ranges::fill(whole ? row : row.subspan(bins.begin, bins.size()), mean);
  }
}

}  // namespace

Picture augmented(const Picture& picture, const config::Augment::Image& settings,
                  const config::Image& format, uint64_t key) {
  Rng rng(key);
  const auto side = static_cast<double>(picture.front().width());
  Picture result = settings.crop() < 1
                       ? crop_picture(picture, random_region(side, settings.crop(), rng), format)
                       : picture;
  move_picture(result, settings, rng);
  if (settings.brightness() > 0) scale_about(result, 0, 1 + rng.within(settings.brightness()));
  if (settings.contrast() > 0) {
    scale_about(result, mean_luma(result), 1 + rng.within(settings.contrast()));
  }
  if (result.size() == 3 && (settings.hue() > 0 || settings.saturation() > 0)) {
    const double turn = rng.within(settings.hue());
    recolor(result, turn, 1 + rng.within(settings.saturation()));
  }
  return result;
}

Spectrogram augmented(Spectrogram clip, const config::Augment::Audio& settings, int64_t max_frames,
                      uint64_t key) {
  Rng rng(key);
  if (settings.stretch() > 0) stretch_clip(clip, 1 + rng.within(settings.stretch()), max_frames);
  if (settings.mask_frames() > 0 || settings.mask_bins() > 0) mask_clip(clip, settings, rng);
  if (settings.delay_frames() > 0) {
    delay_clip(clip, rng.up_to(smaller(settings.delay_frames(), max_frames - clip.sounding)));
  }
  if (settings.gain_db() > 0) {
    const float gain = static_cast<float>(rng.within(settings.gain_db())) * kFeaturePerDecibel;
    clip.frames.each_value([&](float& value) { value += gain; });
    clip.silence += gain;
  }
  return clip;
}

}  // namespace moiety
