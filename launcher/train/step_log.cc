#include "launcher/train/step_log.h"

#include <nlohmann/json.hpp>

#include "runtime/core/error.h"

namespace moiety {
namespace {

// Up to the end of the last line to keep, less its line feed. It reads backwards, since the log
// of a long run is large.
int64_t kept_log_bytes(std::string_view log, int64_t last_step) {
  while (!log.empty()) {
    const size_t start = log.rfind('\n') + 1;
    const auto line = nlohmann::json::parse(log.substr(start), nullptr, false);
    if (line.contains("step") && line["step"].is_number() && line["step"] <= last_step) break;
    log = log.substr(0, start == 0 ? 0 : start - 1);
  }
  return std::ssize(log);
}

}  // namespace

StepLog::StepLog(const std::filesystem::path& path, int64_t last_step)
    : file_(path, OutputFile::Mode::kOpenOrCreate) {
  const int64_t kept = last_step == 0 ? 0 : kept_log_bytes(MappedFile(path).bytes(), last_step);
  if (last_step > 0 && kept == 0 && std::filesystem::file_size(path) > 0) {
    refuse(path.string(), " has no line for a step up to ", last_step,
           ", so it is not the log that the run wrote. Move it away to resume");
  }
  file_.truncate(kept);
  if (kept > 0) file_.append("\n");
}

}  // namespace moiety
