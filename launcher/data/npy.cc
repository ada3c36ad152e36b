#include "launcher/data/token_array.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

// From the header, a Python dict: what stands between `open` and `close` after the key.
std::string header_value(std::string_view header, const std::string& key, char open, char close) {
  const size_t found = header.find("'" + key + "':");
  if (found == std::string_view::npos) return "";
  const size_t begin = header.find(open, found + key.size() + 3);
  const size_t end = header.find(close, begin + 1);
  if (begin == std::string_view::npos || end == std::string_view::npos) return "";
  return std::string(header.substr(begin + 1, end - begin - 1));
}

}  // namespace

std::unique_ptr<TokenArray> open_npy(const DataFile& file) {
  const std::string_view bytes = file.bytes;
  if (!bytes.starts_with(kNpyMagic)) {
    refuse(file.name, " is not a .npy file. If it holds ids with no header, give the source's ",
           "type, such as type=UINT16");
  }
  if (bytes.size() < 12) refuse(file.name, " is truncated in its header");
  const bool short_length = bytes[6] == 1;
  const int64_t begin = short_length ? 10 : 12;
  const int64_t length = short_length ? file.value_at<uint16_t>(8) : file.value_at<uint32_t>(8);
  if (begin + length > std::ssize(bytes)) refuse(file.name, " is truncated in its header");
  const std::string_view header = bytes.substr(begin, length);

  const std::string type = header_value(header, "descr", '\'', '\'');
  if (type.size() != 3 || (type[1] != 'i' && type[1] != 'u') ||
      std::string_view("1248").find(type[2]) == std::string_view::npos) {
    refuse(file.name, " holds values of type '", type, "', but token ids must be integers");
  }
  const std::string shape = header_value(header, "shape", '(', ')');
  int64_t count = 0;
  if (!absl::SimpleAtoi(absl::StripSuffix(absl::StripAsciiWhitespace(shape), ","), &count)) {
    refuse(file.name, " has shape (", shape, "), but token ids must have one dimension");
  }
  return std::make_unique<TokenArray>(file, begin + length,
                                      IdType{type[2] - '0', type[1] == 'i', type[0] == '>'}, count);
}

}  // namespace moiety
