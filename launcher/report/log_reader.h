#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>

namespace moiety {

// The steps that a report shows, both ends included.
struct StepRange {
  int64_t first = 0;
  int64_t last = INT64_MAX;

  bool contains(int64_t step) const { return first <= step && step <= last; }
};

// Reads a run's JSON lines while training may be appending to them, or cutting them back. That is
// why the file is not mapped.
class LogReader {
 public:
  struct Line {
    int64_t step;
    int64_t offset;
    std::string_view text;  // until the next read
  };

  LogReader(std::filesystem::path path, StepRange steps);

  // The next finished line within the range. Its step is found without parsing the rest.
  std::optional<Line> next();
  std::string_view text_at(int64_t offset);

  // For a line that cannot be used.
  void leave_out() { ++left_out_; }
  // Says how many lines were left out. Empty if none was.
  std::string complaint() const;

 private:
  std::optional<std::string_view> read_line();

  std::filesystem::path path_;
  StepRange steps_;
  std::ifstream file_;
  std::unique_ptr<char[]> buffer_;
  int64_t offset_ = 0;
  int64_t last_step_ = -1;
  int64_t left_out_ = 0;
};

}  // namespace moiety
