#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/base/error.h"

namespace moiety::test {

// A new folder, removed with its contents afterwards.
class TempFolder {
 public:
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

  // Returns the file's path.
  std::string write(const std::string& name, const std::string& contents) const;
  std::string read(const std::string& name) const;
  std::vector<nlohmann::json> read_json_lines(const std::string& name) const;

 private:
  std::filesystem::path path_;
};

std::string npy_file(const std::string& type, const std::string& shape, const std::string& data);

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Matches a function that throws an InputError with this in its message.
inline auto is_refused_with(const std::string& text) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(text));
}

}  // namespace moiety::test
