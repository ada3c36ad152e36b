#include "launcher/data/data_file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <fstream>

#include "absl/cleanup/cleanup.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

struct FileStamp {
  uint64_t inode;
  int64_t size, seconds, nanoseconds;

  static std::optional<FileStamp> of(const std::string& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) return std::nullopt;
    return FileStamp{status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  }
  bool operator==(const FileStamp&) const = default;
};

// A process may have only so many mappings, and threads, libraries and the heap need some.
int64_t most_mapped_files() {
  static const int64_t most = [] {
    constexpr int64_t kLeftForOthers = 16384;
    int64_t limit = 65530;
    std::ifstream("/proc/sys/vm/max_map_count") >> limit;
    return limit - std::min(kLeftForOthers, limit / 2);
  }();
  return most;
}

class WatchedFile final : public FileWatch {
 public:
  explicit WatchedFile(std::string path)
      : path_(std::move(path)), stamp_(FileStamp::of(path_)), mapped_(std::in_place, path_) {
    [[maybe_unused]] static const int installed = catch_bus_errors();
    if (mapped_files >= most_mapped_files()) copy_and_unmap();
    if (mapped_) ++mapped_files;
  }
  ~WatchedFile() override {
    if (mapped_) --mapped_files;
    copied_bytes -= std::ssize(copy_);
  }

  std::string_view bytes() const { return mapped_ ? mapped_->bytes() : copy_; }

  void around(const std::function<void()>& action) const override {
    for (const Read* read = current_read; read != nullptr; read = read->outer) {
      if (read->file != this) continue;
      action();
      return;
    }
    const Read read{this, current_read};
    current_read = &read;
    const absl::Cleanup ender = [&] { current_read = read.outer; };
    try {
      action();
    } catch (...) {
      check_unchanged();
      throw;
    }
    check_unchanged();
  }

 private:
  static constexpr int64_t kMostCopiedBytes = int64_t{1} << 30;

  struct Read {
    const WatchedFile* file;
    const Read* outer;
  };

  void copy_and_unmap() {
    if (copied_bytes + std::ssize(bytes()) > kMostCopiedBytes) {
      refuse("cannot open ", path_, ": the data has too many files. vm.max_map_count leaves room ",
             "to map ", most_mapped_files(), ", and 1 GiB more has been copied. Join them into ",
             "larger files, or raise that limit with sysctl");
    }
    around([&] { copy_ = bytes(); });
    copied_bytes += std::ssize(copy_);
    mapped_.reset();
  }

  // A write sets the file's time before its bytes, so a check after the read misses none.
  void check_unchanged() const {
    const std::optional<FileStamp> now = FileStamp::of(path_);
    if (now == stamp_) {
      if (lost_) refuse("cannot read ", path_, ": its file system reported an error");
      return;
    }
    refuse(path_, " changed while it was in use: it was ",
           !now || !stamp_               ? "moved or removed"
           : now->inode != stamp_->inode ? "replaced"
           : now->size < stamp_->size    ? "cut short"
                                         : "written to, or touched");
  }

  static int catch_bus_errors() {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &earlier_action);
  }

  // A page that the file no longer has raises SIGBUS. Zeros take the mapping's place, so that the
  // read can go on to the check at its end.
  static void on_bus_error(int /*signal*/, siginfo_t* info, void* /*context*/) {
    const auto* address = static_cast<const char*>(info->si_addr);
    for (const Read* read = current_read; read != nullptr; read = read->outer) {
      const std::string_view bytes = read->file->bytes();
      if (address < bytes.data() || address >= bytes.data() + bytes.size()) continue;
      read->file->lost_ = true;
      if (mmap(const_cast<char*>(bytes.data()), bytes.size(), PROT_READ,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
        return;
      }
    }
    sigaction(SIGBUS, &earlier_action, nullptr);
    raise(SIGBUS);
  }

  static inline thread_local const Read* current_read = nullptr;
  static inline struct sigaction earlier_action{};
  static inline std::atomic<int64_t> mapped_files = 0;
  static inline std::atomic<int64_t> copied_bytes = 0;

  std::string path_;
  std::optional<FileStamp> stamp_;
  std::optional<MappedFile> mapped_;
  std::string copy_;
  mutable std::atomic<bool> lost_ = false;
};

}  // namespace

DataFile watch_file(const std::filesystem::path& path) {
  if (std::error_code unreadable; std::filesystem::is_directory(path, unreadable)) {
    refuse(path.string(), " is a folder. Name its files with a pattern: ", (path / "*").string());
  }
  const auto file = std::make_shared<WatchedFile>(path);
  if (file->bytes().empty()) refuse(path.string(), " is empty");
  return {path.string(), file->bytes(), file};
}

}  // namespace moiety
