#include "runtime/io/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <array>
#include <system_error>

#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr int64_t kWriteBackBytes = 4 << 20;

std::string last_error() { return std::generic_category().message(errno); }

void check_written(bool succeeded, const std::filesystem::path& path) {
  if (!succeeded) fail("cannot write ", path.string(), ": ", last_error());
}

Descriptor open_to_read(const std::filesystem::path& path, int flags = 0) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
  if (descriptor < 0) refuse("cannot read ", path.string(), ": ", last_error());
  return Descriptor(descriptor);
}

}  // namespace

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  const Descriptor file = open_to_read(path_, O_NONBLOCK);  // a pipe would wait for its writer
  struct stat status{};
  if (fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) {
    refuse("cannot read ", path_.string(), ": it is not a regular file");
  }
  if (status.st_size == 0) return;
  void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file.number(), 0);
  if (start == MAP_FAILED) refuse("cannot map ", path_.string(), ": ", last_error());
  bytes_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

std::string read_small_file(const std::filesystem::path& path) {
  const Descriptor file = open_to_read(path);
  std::string text;
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = read(file.number(), buffer.data(), buffer.size())) {
    if (count < 0) refuse("cannot read ", path.string(), ": ", last_error());
    text.append(buffer.data(), count);
    if (text.size() > 16U << 20U) refuse(path.string(), " is over 16 MiB: too large for settings");
  }
  if (text.find('\0') != std::string::npos) refuse(path.string(), " is not UTF-8 text");
  return std::string(without_byte_order_mark(text));
}

OutputFile::OutputFile(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      file_(open(path_.c_str(),
                 O_WRONLY | O_CREAT | O_CLOEXEC | (mode == Mode::kCreateNew ? O_EXCL : 0) |
                     (mode == Mode::kWriteThrough ? O_DSYNC : 0),
                 0666)) {
  check_written(file_.number() >= 0, path_);
}

// ext4 would account for each block as it is written, which takes a third of the time. Elsewhere
// the call may write zeros. If it fails, so will a write.
void OutputFile::expect_size(int64_t bytes) const {
  struct statfs system{};
  if (fstatfs(file_.number(), &system) == 0 && system.f_type == EXT4_SUPER_MAGIC)
    fallocate(file_.number(), FALLOC_FL_KEEP_SIZE, 0, bytes);
}

void OutputFile::write_at(int64_t offset, std::string_view bytes) {
  unflushed_ += std::ssize(bytes);
  for (end_ = offset; !bytes.empty();) {
    const ssize_t written = pwrite(file_.number(), bytes.data(), bytes.size(), end_);
    if (written < 0 && errno == EINTR) continue;
    check_written(written >= 0, path_);
    bytes.remove_prefix(written);
    end_ += written;
  }
  if (unflushed_ < kWriteBackBytes) return;
  unflushed_ = 0;
  // This starts the disk, which would stand idle until `sync`, and frees the pages that it has
  // written. Fresh pages for a whole file can cost more than the disk does, and push others out of
  // the cache. `sync` reports any failure.
  posix_fadvise(file_.number(), 0, 0, POSIX_FADV_DONTNEED);
}

void OutputFile::sync() { check_written(fsync(file_.number()) == 0, path_); }

void OutputFile::truncate(int64_t size) {
  check_written(ftruncate(file_.number(), size) == 0, path_);
  end_ = size;
}

OutputFile::Lock OutputFile::try_lock(int64_t offset) const {
  const struct flock byte{F_WRLCK, SEEK_SET, offset, 1, 0};
  if (fcntl(file_.number(), F_OFD_SETLK, &byte) == 0) return Lock::kTaken;
  return errno == EAGAIN || errno == EACCES ? Lock::kHeldByAnother : Lock::kUnsupported;
}

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error && error != std::errc::file_exists)
    fail("cannot create ", path.string(), ": ", error.message());
}

void sync_path(const std::filesystem::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.number() < 0) fail("cannot sync ", path.string(), ": ", last_error());
  // EINVAL: the file system has nothing to sync for a folder.
  check_written(fsync(file.number()) == 0 || errno == EINVAL, path);
}

void write_atomically(const std::filesystem::path& path, std::string_view contents) {
  const std::filesystem::path draft = path.string() + ".new";
  OutputFile file(draft, OutputFile::Mode::kOpenOrCreate);
  file.truncate(0);
  file.append(contents);
  file.sync();
  std::filesystem::rename(draft, path);
}

}  // namespace moiety
