// Writing small images, sounds and shards.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace moiety::test {

// A level from 0 to 1.
using Paint = std::function<double(int x, int y, int channel)>;

std::string pnm_file(int width, int height, int channels, const Paint& paint, int maximum = 255);
std::string png_file(int width, int height, int channels, const Paint& paint, int bits = 8);
// With 4 channels, they are inverted inks.
std::string jpeg_file(int width, int height, int channels, const Paint& paint,
                      bool progressive = false);
// Lossless, with 4 channels.
std::string webp_file(int width, int height, const Paint& paint);
std::string with_orientation(const std::string& jpeg, int orientation);

// A sine in the first channel, and silence in the others. `format` is libsndfile's, or 0 for WAV.
std::string tone_file(double hertz, double seconds, int rate = 16000, int channels = 1,
                      int format = 0);

using Members = std::vector<std::pair<std::string, std::string>>;
// Written by the system's tar.
std::string tar_file(const Members& members, const std::string& format = "gnu");

}  // namespace moiety::test
