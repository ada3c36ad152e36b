#include "launcher/media/raster.h"

#include <algorithm>
#include <charconv>

namespace moiety {
namespace {

constexpr std::string_view kPnmBlanks = " \t\r\n\v\f";

[[noreturn]] void refuse_pnm(const char* cause) {
  refuse("it is a damaged PGM or PPM file: ", cause);
}

void skip_comment(std::string_view& rest) {
  if (rest.starts_with('#')) rest.remove_prefix(std::min(rest.find_first_of("\r\n"), rest.size()));
}

int32_t take_number(std::string_view& rest) {
  do {
    skip_comment(rest);
    rest.remove_prefix(std::min(rest.find_first_not_of(kPnmBlanks), rest.size()));
  } while (rest.starts_with('#'));
  if (rest.empty()) refuse_pnm("it is cut short");
  int32_t number = 0;
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
  if (error != std::errc() || number < 0) refuse_pnm("something else stands where a number should");
  rest.remove_prefix(end - rest.data());
  return number;
}

void read_decimal_samples(std::string_view rest, int64_t count, Raster& raster) {
  for (int64_t index = 0; index < count; ++index) {
    const int32_t value = take_number(rest);
    if (value > raster.maximum) refuse_pnm("a sample is above its maximum");
    if (raster.sample_bytes() == 2) raster.bytes.push_back(static_cast<uint8_t>(value / 256));
    raster.bytes.push_back(static_cast<uint8_t>(value % 256));
  }
}

void read_binary_samples(std::string_view rest, int64_t count, Raster& raster) {
  const int64_t size = count * raster.sample_bytes();
  skip_comment(rest);
  // One blank ends the header. Windows tools may write two, which the file's size then shows.
  const int64_t blanks = rest.starts_with("\r\n") && std::ssize(rest) >= size + 2 ? 2 : 1;
  if (std::ssize(rest) < blanks + size) refuse_pnm("it is cut short");
  if (kPnmBlanks.find(rest.front()) == std::string_view::npos) refuse_pnm("its header has no end");
  raster.bytes.assign(rest.begin() + blanks, rest.begin() + blanks + size);
  if (raster.maximum == 255 || raster.maximum == 65535) return;
  for (int64_t index = 0; index < count; ++index) {
    if (raster.sample(index) > raster.maximum) refuse_pnm("a sample is above its maximum");
  }
}

}  // namespace

bool is_pnm(std::string_view file) {
  return std::ranges::any_of(std::initializer_list<std::string_view>{"P2", "P3", "P5", "P6"},
                             [&](std::string_view magic) { return file.starts_with(magic); });
}

Raster decode_pnm(std::string_view file, const RasterLimits& limits) {
  const char kind = file[1];
  std::string_view rest = file.substr(2);
  Raster raster;
  raster.channels = kind == '3' || kind == '6' ? 3 : 1;
  raster.width = take_number(rest);
  raster.height = take_number(rest);
  raster.maximum = take_number(rest);
  limits.check(raster.width, raster.height);
  if (raster.maximum < 1 || raster.maximum > 65535) refuse_pnm("its maximum is not 1 to 65535");
  const int64_t count = raster.width * raster.height * raster.channels;
  if (kind < '5') {
    read_decimal_samples(rest, count, raster);
  } else {
    read_binary_samples(rest, count, raster);
  }
  return raster;
}

}  // namespace moiety
