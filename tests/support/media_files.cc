#include "tests/support/media_files.h"

#include <png.h>
#include <sndfile.h>
#include <webp/encode.h>

#include <cmath>
#include <cstdio>
#include <numbers>

// This needs <cstdio> first.
#include <jpeglib.h>

#include "tests/support/program.h"

namespace moiety::test {
namespace {

std::string painted_samples(int width, int height, int channels, const Paint& paint, int maximum) {
  std::string bytes;
  for (int index = 0; index < width * height * channels; ++index) {
    const int pixel = index / channels;
    const auto level = std::lround(maximum * paint(pixel % width, pixel / width, index % channels));
    if (maximum > 255) bytes += static_cast<char>(level / 256);
    bytes += static_cast<char>(level % 256);
  }
  return bytes;
}

}  // namespace

std::string pnm_file(int width, int height, int channels, const Paint& paint, int maximum) {
  return concat(channels == 1 ? "P5" : "P6", "\n", width, " ", height, "\n", maximum, "\n",
                painted_samples(width, height, channels, paint, maximum));
}

std::string png_file(int width, int height, int channels, const Paint& paint, int bits) {
  std::string samples = painted_samples(width, height, channels, paint, bits == 8 ? 255 : 65535);
  std::string file;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto write = [](png_structp self, png_bytep bytes, size_t size) {
    static_cast<std::string*>(png_get_io_ptr(self))->append(bytes, bytes + size);
  };
  png_set_write_fn(png, &file, write, [](png_structp) {});
  const std::array types{PNG_COLOR_TYPE_GRAY, PNG_COLOR_TYPE_GA, PNG_COLOR_TYPE_RGB,
                         PNG_COLOR_TYPE_RGBA};
  png_set_IHDR(png, info, width, height, bits, types.at(channels - 1), PNG_INTERLACE_ADAM7, 0, 0);
  std::vector<png_bytep> rows;
  for (size_t first = 0; first < samples.size(); first += samples.size() / height) {
    rows.push_back(reinterpret_cast<png_bytep>(&samples[first]));
  }
  png_set_rows(png, info, rows.data());
  png_write_png(png, info, PNG_TRANSFORM_IDENTITY, nullptr);
  png_destroy_write_struct(&png, &info);
  return file;
}

std::string jpeg_file(int width, int height, int channels, const Paint& paint, bool progressive) {
  std::string samples = painted_samples(width, height, channels, paint, 255);
  jpeg_error_mgr errors{};
  jpeg_compress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  jpeg_create_compress(&jpeg);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&jpeg, &bytes, &size);
  jpeg.image_width = width;
  jpeg.image_height = height;
  jpeg.input_components = channels;
  jpeg.in_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_RGB : JCS_CMYK;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, 100, TRUE);
  jpeg.comp_info[0].h_samp_factor = jpeg.comp_info[0].v_samp_factor = 1;
  if (progressive) jpeg_simple_progression(&jpeg);
  jpeg_start_compress(&jpeg, TRUE);
  for (size_t first = 0; first < samples.size(); first += samples.size() / height) {
    auto* row = reinterpret_cast<JSAMPROW>(&samples[first]);
    jpeg_write_scanlines(&jpeg, &row, 1);
  }
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  std::string file(bytes, bytes + size);
  free(bytes);
  return file;
}

std::string webp_file(int width, int height, const Paint& paint) {
  const std::string samples = painted_samples(width, height, 4, paint, 255);
  uint8_t* bytes = nullptr;
  const size_t size = WebPEncodeLosslessRGBA(reinterpret_cast<const uint8_t*>(samples.data()),
                                             width, height, 4 * width, &bytes);
  std::string file(bytes, bytes + size);
  WebPFree(bytes);
  return file;
}

std::string with_orientation(const std::string& jpeg, int orientation) {
  using std::operator""s;
  const std::string tags = "Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0"s +
                           static_cast<char>(orientation) + "\0\0\0\0\0\0"s;
  return jpeg.substr(0, 2) + "\xff\xe1\0"s + static_cast<char>(tags.size() + 2) + tags +
         jpeg.substr(2);
}

std::string tone_file(double hertz, double seconds, int rate, int channels, int format) {
  const int64_t frames = std::lround(seconds * rate);
  std::vector<double> samples(frames * channels);
  for (int64_t frame = 0; frame < frames; ++frame) {
    samples[frame * channels] =
        0.2 * channels * std::sin(2 * std::numbers::pi * hertz * static_cast<double>(frame) / rate);
  }
  const TempFolder folder;
  SF_INFO info{0, rate, channels, format == 0 ? SF_FORMAT_WAV | SF_FORMAT_PCM_16 : format, 0, 0};
  SNDFILE* file = sf_open((folder / "tone").c_str(), SFM_WRITE, &info);
  EXPECT_EQ(sf_writef_double(file, samples.data(), frames), frames);
  sf_close(file);
  return folder.read("tone");
}

std::string tar_file(const Members& members, const std::string& format) {
  const TempFolder folder;
  Words command{"tar", "--format=" + format, "-cf", "shard"};
  for (const auto& [name, contents] : members) {
    std::filesystem::create_directories((folder.path() / name).parent_path());
    folder.write(name, contents);
    command.push_back(name);
  }
  EXPECT_EQ(Process(command, folder).wait().status, 0);
  return folder.read("shard");
}

}  // namespace moiety::test
