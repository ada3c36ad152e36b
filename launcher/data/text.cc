#include "launcher/data/text.h"

#include <bit>

#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

constexpr size_t kTextCheckedAtStart = 4U << 20U;

[[noreturn]] void refuse_binary(const DataFile& file, const char* byte) {
  refuse(file.name, " is neither UTF-8 text nor a known kind of token file (see byte ",
         byte - file.bytes.data(), "). Save text as UTF-8; for ids with no header, give the ",
         "source's type, such as type=UINT16");
}

// The first byte that does not belong in UTF-8 text, or null. A character that is cut off at either
// end passes, since people split files at any byte.
const char* first_foreign_byte(std::string_view text) {
  const auto leading_ones = [](char byte) { return std::countl_one(static_cast<uint8_t>(byte)); };
  size_t next = 0;
  while (next < 3 && next < text.size() && leading_ones(text[next]) == 1) ++next;
  size_t controls = 0;
  while (next < text.size()) {
    const char* first = &text[next++];
    const int ones = leading_ones(*first);
    if (*first == 0 || ones == 1 || ones > 4) return first;
    // Text has the odd control character, but a file of small ids has many.
    const bool control = ones == 0 && *first < ' ' && (*first < '\t' || *first > '\r');
    if (control && *first != '\033' && ++controls > text.size() / 50 + 1) return first;
    for (int more = 1; more < ones && next < text.size(); ++more) {
      if (leading_ones(text[next++]) != 1) return first;
    }
  }
  return nullptr;
}

class TextSource final : public TokenSource {
 public:
  explicit TextSource(const DataFile& file)
      : TokenSource(file.name), file_(file), text_(checked_text(file)), bytes_(std::ssize(text_)) {
    if (text_.find_first_not_of(" \t\r\n") == std::string_view::npos) refuse(name(), " is empty");
    if (text_.substr(0, kTextCheckedAtStart).find("\r\n") == std::string_view::npos) return;
    bytes_ = 0;
    for (int64_t place = 0; place < std::ssize(text_); ++place) {
      if (is_crlf(place)) continue;
      if (bytes_++ % kMarkEvery == 0) marks_.push_back(place);
    }
  }

  int64_t size() const override { return bytes_ + 1; }
  bool is_text() const override { return true; }
  bool has_documents() const override { return true; }
  std::vector<int64_t> document_starts(Range offsets) const override {
    return std::vector<int64_t>(offsets.begin == 0 ? 1 : 0, 0);
  }

  void fetch(int64_t first, std::span<int64_t> ids) const override {
    file_.reading([&] {
      int64_t place = place_of(first);
      for (int64_t& id : ids) {
        id = place >= std::ssize(text_) ? kEndOfDocument : static_cast<uint8_t>(text_[place]);
        if (id == 0) refuse_binary(file_, &text_[place]);
        place = after(place);
      }
    });
  }

 private:
  static constexpr int64_t kMarkEvery = 1024;

  bool is_crlf(int64_t place) const {
    return place + 1 < std::ssize(text_) && text_[place] == '\r' && text_[place + 1] == '\n';
  }
  int64_t after(int64_t place) const {
    return place + (!marks_.empty() && is_crlf(place + 1) ? 2 : 1);
  }
  int64_t place_of(int64_t offset) const {
    if (marks_.empty()) return offset;
    if (offset == bytes_) return std::ssize(text_);
    int64_t place = marks_[offset / kMarkEvery];
    for (int64_t left = offset % kMarkEvery; left > 0; --left) place = after(place);
    return place;
  }

  DataFile file_;
  std::string_view text_;
  int64_t bytes_;               // that are tokens
  std::vector<int64_t> marks_;  // with CRLF line ends: the place of every kMarkEvery-th token
};

}  // namespace

void refuse_if_wide_text(const DataFile& file) {
  using std::operator""sv;
  for (const std::string_view mark : {"\xff\xfe"sv, "\xfe\xff"sv, "\0\0\xfe\xff"sv}) {
    if (file.bytes.starts_with(mark)) refuse(file.name, " is UTF-16 or UTF-32. Save it as UTF-8");
  }
}

std::string_view checked_text(const DataFile& file) {
  refuse_if_wide_text(file);
  const std::string_view text = without_byte_order_mark(file.bytes);
  if (const char* byte = first_foreign_byte(text.substr(0, kTextCheckedAtStart))) {
    refuse_binary(file, byte);
  }
  return text;
}

std::unique_ptr<TokenSource> open_text(const DataFile& file) {
  return std::make_unique<TextSource>(file);
}

}  // namespace moiety
