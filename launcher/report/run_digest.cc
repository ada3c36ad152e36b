#include "launcher/report/run_digest.h"

#include <iomanip>

#include "launcher/config/parse.h"
#include "launcher/config/run_folder.h"
#include "launcher/config/schema.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

PageData settings_of_run(const RunFolder& folder, PageData& notes) {
  PageData settings = PageData::object();
  config::Run run;
  try {
    parse_file(folder.config(), run);
  } catch (const InputError& error) {
    notes.push_back(concat("no settings are shown: ", error.what()));
    return settings;
  }
  for (const Setting& setting : settings_in(run)) settings[setting.path] = setting.text;
  return settings;
}

PageData digest_log(const std::filesystem::path& path, StepRange steps,
                    PageData (*digest)(LogReader&), PageData& notes) {
  if (!std::filesystem::exists(path)) return nullptr;
  LogReader log(path, steps);
  PageData page = digest(log);
  if (!log.complaint().empty()) notes.push_back(log.complaint());
  return page;
}

}  // namespace

PageData digest_run(const std::filesystem::path& source, StepRange steps) {
  const RunFolder run = RunFolder::around(source);
  const std::filesystem::path& folder = run.path();
  if (std::error_code error; !std::filesystem::exists(run.metrics(), error)) {
    refuse(folder.string(), " is not a run's folder: ",
           error ? error.message() : "no " + run.metrics().filename().string());
  }
  std::string status;
  if (std::filesystem::is_regular_file(folder / "status")) {
    std::ifstream(folder / "status") >> std::setw(32) >> status;
  }
  PageData notes = PageData::array();
  PageData page{{"folder", std::filesystem::absolute(folder).lexically_normal().string()},
                {"status", status},
                {"settings", settings_of_run(run, notes)},
                {"metrics", digest_log(run.metrics(), steps, digest_metrics, notes)},
                {"diagnostics", digest_log(run.diagnostics(), steps, digest_diagnostics, notes)}};
  if (page["metrics"]["lastStep"] < 0) {
    notes.push_back(concat(run.metrics().string(), " has no steps to show"));
  }
  page["notes"] = notes;
  return page;
}

}  // namespace moiety
