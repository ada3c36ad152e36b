#include "launcher/data/text.h"

#include "absl/strings/str_replace.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

// Every rank scans the whole file at start-up.
constexpr size_t kLargestText = size_t{4} << 30U;

class TextSource final : public TokenSource {
 public:
  explicit TextSource(std::unique_ptr<MappedFile> file)
      : TokenSource(file->path()),
        file_(std::move(file)),
        text_(without_byte_order_mark(file_->bytes())) {
    if (text_.size() > kLargestText) {
      refuse(path().string(), " is over 4 GiB, the limit for text. Split it, or give token ids");
    }
    if (const size_t zero = text_.find('\0'); zero != std::string_view::npos) {
      refuse(path().string(), " is neither UTF-8 text nor a .npy file: byte ", zero, " is zero");
    }
    if (text_.find("\r\n") != std::string_view::npos) {
      cleaned_ = absl::StrReplaceAll({text_.data(), text_.size()}, {{"\r\n", "\n"}});
      text_ = cleaned_;
    }
  }

  int64_t size() const override { return std::ssize(text_) + 1; }
  bool is_text() const override { return true; }

 private:
  int64_t id_at(int64_t offset) const override {
    return offset == std::ssize(text_) ? kEndOfDocument : static_cast<unsigned char>(text_[offset]);
  }

  std::unique_ptr<MappedFile> file_;
  std::string cleaned_;
  std::string_view text_;
};

}  // namespace

std::unique_ptr<TokenSource> open_text(std::unique_ptr<MappedFile> file) {
  return std::make_unique<TextSource>(std::move(file));
}

}  // namespace moiety
