#include "launcher/data/npy.h"

#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "runtime/core/error.h"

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

class NpySource final : public TokenSource {
 public:
  explicit NpySource(std::unique_ptr<MappedFile> file)
      : TokenSource(file->path()), file_(std::move(file)) {
    const std::string name = path().string();
    const std::string_view bytes = file_->bytes();
    if (!bytes.starts_with(kNpyMagic) || bytes.size() < 12) refuse(name, " is not a .npy file");
    const size_t length_bytes = bytes[6] == 1 ? 2 : 4;
    uint32_t length = 0;
    memcpy(&length, &bytes[8], length_bytes);
    if (8 + length_bytes + length > bytes.size()) refuse(name, " is truncated in its header");
    const std::string_view header = bytes.substr(8 + length_bytes, length);
    ids_ = bytes.substr(8 + length_bytes + length);

    const std::string type = header_value(header, "descr", '\'', '\'');
    if (type.size() != 3 || (type[1] != 'i' && type[1] != 'u') ||
        std::string_view("1248").find(type[2]) == std::string_view::npos) {
      refuse(name, " holds values of type '", type, "', but token ids must be integers");
    }
    big_endian_ = type[0] == '>';
    signed_ = type[1] == 'i';
    width_ = type[2] - '0';

    const std::string shape = header_value(header, "shape", '(', ')');
    if (!absl::SimpleAtoi(absl::StripSuffix(absl::StripAsciiWhitespace(shape), ","), &size_) ||
        size_ < 0) {
      refuse(name, " has shape (", shape, "), but token ids must have one dimension");
    }
    if (std::ssize(ids_) / width_ < size_) {
      refuse(name, " is truncated: it holds ", std::ssize(ids_) / width_, " of its ", size_,
             " tokens");
    }
  }

  int64_t size() const override { return size_; }
  bool is_text() const override { return false; }

 private:
  int64_t id_at(int64_t offset) const override {
    uint64_t bits = 0;
    memcpy(&bits, &ids_[offset * width_], width_);
    const int unused = 64 - 8 * width_;
    bits = big_endian_ ? __builtin_bswap64(bits) : bits << unused;
    return signed_ ? static_cast<int64_t>(bits) >> unused : static_cast<int64_t>(bits >> unused);
  }

  std::unique_ptr<MappedFile> file_;
  std::string_view ids_;
  int64_t size_ = 0;
  int width_ = 1;
  bool signed_ = false;
  bool big_endian_ = false;
};

}  // namespace

std::unique_ptr<TokenSource> open_npy(std::unique_ptr<MappedFile> file) {
  return std::make_unique<NpySource>(std::move(file));
}

}  // namespace moiety
