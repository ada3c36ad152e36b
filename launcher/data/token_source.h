#pragma once

#include <filesystem>
#include <memory>
#include <span>

namespace moiety {

// Text trains as its bytes, with this token after each document.
inline constexpr int32_t kEndOfDocument = 256;
inline constexpr int32_t kByteVocabulary = 257;

// A file as one run of token ids.
class TokenSource {
 public:
  explicit TokenSource(std::filesystem::path path) : path_(std::move(path)) {}
  virtual ~TokenSource() = default;

  const std::filesystem::path& path() const { return path_; }
  virtual int64_t size() const = 0;
  virtual bool is_text() const = 0;

  // Refuses an id outside the vocabulary, naming the file, offset and id.
  void read(int64_t first, std::span<int32_t> tokens, int32_t vocabulary) const;

 private:
  virtual int64_t id_at(int64_t offset) const = 0;

  std::filesystem::path path_;
};

// Picks the reader by the file's contents.
std::unique_ptr<TokenSource> open_token_source(const std::filesystem::path& path);

}  // namespace moiety
