#include "launcher/checkpoint/run_folder.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "launcher/config/parse.h"
#include "runtime/core/error.h"
#include "runtime/io/file.h"

namespace moiety {

namespace fs = std::filesystem;

fs::path RunFolder::checkpoint(int64_t step) const {
  return checkpoints() / absl::StrFormat("step-%08d", step);
}

fs::path RunFolder::newest_checkpoint() const {
  if (!fs::exists(config())) refuse(path_.string(), " is not a run's folder: no config.txtpb");
  int64_t newest = -1;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoints(), missing)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with("step-") && absl::SimpleAtoi(name.substr(5), &step)) {
      newest = std::max(newest, step);
    }
  }
  if (newest < 0) refuse(path_.string(), " has no complete checkpoint");
  return checkpoint(newest);
}

void RunFolder::refuse_if_used() const {
  for (const fs::path& part : {config(), metrics(), checkpoints()}) {
    std::error_code unreadable;
    if (fs::exists(part, unreadable)) {
      refuse(path_.string(), " already holds a run (", part.filename().string(),
             "). Choose another output, or remove it");
    }
  }
}

void RunFolder::create(const config::Run& run) const {
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) refuse("cannot create the output folder ", path_.string(), ": ", error.message());
  // Of two jobs that start at once, only one can create this.
  OutputFile(config(), OutputFile::Mode::kCreateNew).append(to_text(run));
}

}  // namespace moiety
