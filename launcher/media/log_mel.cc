#include "launcher/media/log_mel.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unsupported/Eigen/FFT>

namespace moiety {
namespace {

// Slaney's scale is linear up to the knee, and logarithmic above it.
constexpr double kKneeHertz = 1000;
constexpr double kKneeMel = 15;

double log_hertz_per_mel() { return std::log(6.4) / 27; }

double mel_of(double hertz) {
  return hertz < kKneeHertz ? hertz * kKneeMel / kKneeHertz
                            : kKneeMel + std::log(hertz / kKneeHertz) / log_hertz_per_mel();
}

double hertz_of(double mel) {
  return mel < kKneeMel ? mel * kKneeHertz / kKneeMel
                        : kKneeHertz * std::exp((mel - kKneeMel) * log_hertz_per_mel());
}

float feature_of(double power) {
  return static_cast<float>((std::log10(std::max(power, 1e-10)) + 4) / 4);
}

}  // namespace

std::vector<float> Spectrogram::first_frames(int64_t count) const {
  std::vector<float> values(count * frames.width(), silence);
  for (int64_t frame = 0; frame < smaller(count, frames.height()); ++frame) {
    std::ranges::copy(frames.row(frame), values.begin() + frame * frames.width());
  }
  return values;
}

LogMel::LogMel(const config::Audio& format) : hop_(format.hop()), max_frames_(format.max_frames()) {
  for (int index = 0; index < format.window(); ++index) {
    window_.push_back(0.5 - 0.5 * std::cos(2 * std::numbers::pi * index / format.window()));
  }
  const double mel_step = mel_of(format.rate() / 2.0) / (format.bins() + 1);
  const double hertz_step = static_cast<double>(format.rate()) / format.window();
  for (int bin = 0; bin < format.bins(); ++bin) {
    const double low = hertz_of(bin * mel_step);
    const double peak = hertz_of((bin + 1) * mel_step);
    const double high = hertz_of((bin + 2) * mel_step);
    Band& band = bands_.emplace_back();
    band.first = std::lround(std::ceil(low / hertz_step));
    for (int64_t line = band.first; line <= format.window() / 2; ++line) {
      const double hertz = static_cast<double>(line) * hertz_step;
      if (hertz >= high) break;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      band.weights.push_back(height * 2 / (high - low));
    }
  }
}

Spectrogram LogMel::of(std::span<const float> samples) const {
  constexpr float kRangeDecibels = 80;
  const int64_t count = std::ssize(samples);
  const int64_t half = std::ssize(window_) / 2;
  // The padded sound is mirrored at both ends.
  const auto sample_at = [&](int64_t index) {
    const int64_t last = most_samples() - 1;
    const int64_t mirrored = std::abs(index > last ? 2 * last - index : index);
    return mirrored < count ? double{samples[mirrored]} : 0.0;
  };
  Plane frames(std::ssize(bands_), smaller(divide_up(count + half, hop_), max_frames_));
  Eigen::FFT<double> transform;
  transform.SetFlag(Eigen::FFT<double>::HalfSpectrum);
  std::vector<double> windowed(window_.size());
  std::vector<std::complex<double>> lines(window_.size());
  float loudest = feature_of(0);
  for (int64_t frame = 0; frame < frames.height(); ++frame) {
    for (int64_t i = 0; i < 2 * half; ++i) {
      windowed[i] = window_[i] * sample_at(frame * hop_ - half + i);
    }
    transform.fwd(lines.data(), windowed.data(), 2 * half);
    float* feature = frames.row(frame).data();
    for (const Band& band : bands_) {
      double power = 0;
      int64_t line = band.first;
      for (const double weight : band.weights) power += weight * std::norm(lines[line++]);
      *feature = feature_of(power);
      loudest = std::max(loudest, *feature++);
    }
  }
  const float silence = std::max(feature_of(0), loudest - kRangeDecibels * kFeaturePerDecibel);
  frames.each_value([&](float& value) { value = std::max(value, silence); });
  return {std::move(frames), divide_up(count, hop_), silence};
}

}  // namespace moiety
