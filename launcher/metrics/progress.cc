#include "launcher/metrics/progress.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/strings/str_format.h"
#include "launcher/stop/own_ranks.h"
#include "runtime/base/readable.h"

namespace moiety {
namespace {

std::string output_of(const std::string& process) {
  std::error_code unreadable;
  return std::filesystem::read_symlink("/proc/" + process + "/fd/1", unreadable);
}

std::string parent_of(const std::string& process) {
  std::ifstream status("/proc/" + process + "/status");
  std::string word;
  while (status >> word && word != "PPid:") {
  }
  return status >> word ? word : "";
}

// mpirun gives every rank a pseudo-terminal, even when its own output goes to a file. So under
// mpirun, ask the first ancestor whose output is not that one.
bool writes_to_terminal() {
  if (const std::optional<bool> known = own_ranks_write_to_terminal()) return *known;
  if (isatty(STDOUT_FILENO) == 0) return false;
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr) return true;
  const std::string own = output_of("self");
  std::string process = parent_of("self");
  while (output_of(process) == own) process = parent_of(process);
  return output_of(process).starts_with("/dev/pts/") || output_of(process).starts_with("/dev/tty");
}

}  // namespace

Progress::Progress(int64_t last_step, bool speaks)
    : last_step_(last_step), speaks_(speaks), live_(speaks && writes_to_terminal()) {}

Progress::~Progress() {
  if (line_open_) std::cout << std::endl;
}

void Progress::say(const std::string& line) {
  if (speaks_) std::cout << (line_open_ ? "\r\033[K" : "") << line << std::endl;
  line_open_ = false;
}

void Progress::show(const StepReport& report) {
  if (!speaks_) return;
  const bool lasting = report.validation_loss || report.step == last_step_;
  const double pause_s = live_ ? 0.1 : 10;
  if (steps_seen_++ > 0 && !lasting && since_shown_.seconds() < pause_s) return;
  since_shown_ = {};

  const double per_step = since_start_.seconds() / static_cast<double>(steps_seen_);
  const double left = std::ceil(per_step * static_cast<double>(last_step_ - report.step));
  std::string line = absl::StrFormat("step %d/%d  loss %.4f  %s tokens/s", report.step, last_step_,
                                     report.loss, with_commas(std::llround(report.tokens_per_s())));
  if (report.validation_loss)
    absl::StrAppendFormat(&line, "  validation %.4f", *report.validation_loss);
  if (left > 0) line += "  " + readable_time(left) + " left";
  line_open_ = live_ && !lasting;
  std::cout << (live_ ? "\r\033[K" : "") << line << (line_open_ ? "" : "\n") << std::flush;
}

}  // namespace moiety
