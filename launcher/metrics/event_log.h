#pragma once

#include <string>

#include "runtime/io/file.h"

namespace moiety {

// A folder of TensorBoard's event files, one for each job, with each step once.
class EventLog {
 public:
  // Drops the events after `last_step`, and tells a TensorBoard that has read them to do so too.
  EventLog(const std::filesystem::path& folder, int64_t last_step, const std::string& settings);

  void append(int64_t step, const std::string& json_line);

 private:
  OutputFile file_;
};

}  // namespace moiety
