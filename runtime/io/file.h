#pragma once

#include <filesystem>
#include <string_view>

namespace moiety {

// A whole file, read-only. One that cannot be read is an InputError.
class MappedFile {
 public:
  explicit MappedFile(std::filesystem::path path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::string_view bytes() const { return bytes_; }

 private:
  std::filesystem::path path_;
  std::string_view bytes_;
};

std::string_view without_byte_order_mark(std::string_view text);

// A settings file of at most 16 MiB, less any byte order mark. It may be a pipe.
std::string read_small_file(const std::filesystem::path& path);

// A file to write. Every failure is an error that names it.
class OutputFile {
 public:
  enum class Mode : uint8_t { kCreateNew, kOpenOrCreate };

  OutputFile(std::filesystem::path path, Mode mode);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write_at(int64_t offset, std::string_view bytes);
  // Writes after the bytes that this object wrote last.
  void append(std::string_view bytes) { write_at(end_, bytes); }
  void sync();

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t end_ = 0;
};

}  // namespace moiety
