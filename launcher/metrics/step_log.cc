#include "launcher/metrics/step_log.h"

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"

namespace moiety {
namespace {

struct LogEnd {
  int64_t bytes = 0;  // without the last line feed
  int64_t step = 0;
};

// The last whole line of a step up to `last_step`. It reads backwards, since the log of a long run
// is large.
LogEnd find_log_end(std::string_view log, int64_t last_step) {
  while (!log.empty()) {
    const size_t start = log.rfind('\n') + 1;
    const auto line = nlohmann::json::parse(log.substr(start), nullptr, false);
    if (line.contains("step") && line["step"].is_number() && line["step"] <= last_step) {
      return {std::ssize(log), line["step"]};
    }
    log = log.substr(0, start == 0 ? 0 : start - 1);
  }
  return {};
}

}  // namespace

StepLog::StepLog(const std::filesystem::path& path, int64_t last_step)
    : file_(path, OutputFile::Mode::kOpenOrCreate) {
  const MappedFile log(path);
  last_step_found_ = find_log_end(log.bytes(), INT64_MAX).step;
  const int64_t kept = last_step == 0 ? 0 : find_log_end(log.bytes(), last_step).bytes;
  // A branch's log begins after the step that it took over.
  const bool begins_next = log.bytes().starts_with(concat("{\"step\":", last_step + 1, ","));
  if (last_step > 0 && kept == 0 && !log.bytes().empty() && !begins_next) {
    refuse(path.string(), " has no line for a step up to ", last_step,
           ", so it is not the log that the run wrote. Move it away to resume");
  }
  file_.truncate(kept);
  if (kept > 0) file_.append("\n");
}

}  // namespace moiety
