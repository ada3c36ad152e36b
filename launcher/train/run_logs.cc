#include "launcher/train/run_logs.h"

#include "launcher/config/schema.h"
#include "launcher/diagnostics/diagnostics.h"

namespace moiety {
namespace {

std::string listed_settings(config::Run run) {
  run.mutable_model()->clear_pretrained_config();
  std::string lines;
  for (const Setting& setting : settings_in(run))
    lines += concat(setting.path, "=", setting.text, "\n");
  return lines;
}

}  // namespace

RunLogs::RunLogs(const RunFolder& folder, const config::Run& run, int64_t last_step)
    : metrics_(folder.metrics(), last_step),
      events_(folder.path() / "tensorboard", last_step, listed_settings(run)) {
  if (run.diagnostics().every() > 0 || std::filesystem::exists(folder.diagnostics())) {
    diagnostics_ = open_diagnostics(folder.diagnostics(), last_step);
  }
}

void RunLogs::append(int64_t step, const std::string& metrics, const std::string& diagnostics) {
  if (diagnostics_ && !diagnostics.empty()) diagnostics_->append(diagnostics);
  metrics_.append(metrics);
  events_.append(step, metrics);
}

}  // namespace moiety
