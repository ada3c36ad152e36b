#pragma once

#include <filesystem>
#include <string_view>

#include "runtime/io/descriptor.h"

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

// A file to write. Every failure is an error that names it. A large one does not stay in the page
// cache, so it is best written in order.
class OutputFile {
 public:
  // kWriteThrough is kOpenOrCreate, and each write waits for the disk.
  enum class Mode : uint8_t { kCreateNew, kOpenOrCreate, kWriteThrough };

  OutputFile(std::filesystem::path path, Mode mode);

  // A hint that the file will have this many bytes.
  void expect_size(int64_t bytes) const;
  void write_at(int64_t offset, std::string_view bytes);
  // Writes after the bytes that this object wrote last.
  void append(std::string_view bytes) { write_at(end_, bytes); }
  void sync();
  // Drops what follows the first `size` bytes, and appends from there.
  void truncate(int64_t size);

  enum class Lock : uint8_t { kTaken, kHeldByAnother, kUnsupported };
  // Locks one byte, which need not exist, until this object or its process is gone.
  Lock try_lock(int64_t offset) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
  int64_t end_ = 0;
  int64_t unflushed_ = 0;  // bytes written since the disk was last started
};

// With its parents. Others may be making it at the same moment.
void make_folder(const std::filesystem::path& path);

// Waits until a file, or a folder's list of names, is on the disk.
void sync_path(const std::filesystem::path& path);

// A reader, even after a crash, finds the old contents or the new.
void write_atomically(const std::filesystem::path& path, std::string_view contents);

}  // namespace moiety
