#pragma once

#include <cstring>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace moiety {

// Holds a file's bytes, and notices if the file changes under them.
class FileWatch {
 public:
  virtual ~FileWatch() = default;
  virtual void around(const std::function<void()>& action) const = 0;
};

// A file's bytes, as the readers see them.
struct DataFile {
  std::string name;
  std::string_view bytes;
  std::shared_ptr<const FileWatch> watch = nullptr;

  // Every use of `bytes` belongs in such an action. If the file has changed, what the action
  // returned or threw gives way to a refusal. Nested calls leave that to the outermost.
  auto reading(const auto& action) const {
    using Result = decltype(action());
    if (!watch) return action();
    if constexpr (std::is_void_v<Result>) {
      watch->around(action);
    } else {
      std::optional<Result> result;
      watch->around([&] { result.emplace(action()); });
      return *std::move(result);
    }
  }

  // The little-endian value at an offset, which need not be aligned.
  template <class T>
  T value_at(int64_t offset) const {
    T value;
    memcpy(&value, bytes.data() + offset, sizeof(T));
    return value;
  }
};

// Maps a file, and watches it for changes. Refuses a folder or an empty file.
DataFile watch_file(const std::filesystem::path& path);

}  // namespace moiety
