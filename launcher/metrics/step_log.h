#pragma once

#include <string>

#include "runtime/io/file.h"

namespace moiety {

// A file of JSON lines, with each step at most once.
class StepLog {
 public:
  // Drops whatever follows the line of `last_step`: steps to be taken again, and half a line.
  StepLog(const std::filesystem::path& path, int64_t last_step);

  // The last step that the file had when it was opened, or 0.
  int64_t last_step_found() const { return last_step_found_; }

  void append(const std::string& line) { file_.append(line); }

 private:
  OutputFile file_;
  int64_t last_step_found_;
};

}  // namespace moiety
