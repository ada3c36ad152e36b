#include "launcher/config/run_folder.h"

#include <map>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "launcher/config/parse.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {

namespace fs = std::filesystem;

RunFolder RunFolder::around(const fs::path& path) {
  std::error_code missing;
  const fs::path parent = fs::canonical(path, missing).parent_path();
  RunFolder of_best(path.parent_path());
  const RunFolder of_checkpoint(parent.parent_path());
  if (path == of_best.best() && fs::is_regular_file(path)) return of_best;
  const bool is_in_run =
      parent == of_checkpoint.checkpoint_directory() && fs::exists(of_checkpoint.config());
  return is_in_run ? of_checkpoint : RunFolder(path);
}

fs::path RunFolder::checkpoint(int64_t step) const {
  return checkpoint_directory() / absl::StrFormat("step-%08d", step);
}

fs::path RunFolder::partial_checkpoint(int64_t step, const std::string& job) const {
  return checkpoint_directory() / concat("partial-", step, "-", job);
}

std::vector<fs::path> RunFolder::checkpoints() const {
  std::map<int64_t, fs::path, std::greater<>> by_step;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint_directory(), error)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with("step-") && absl::SimpleAtoi(name.substr(5), &step)) by_step[step] = entry;
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    refuse("cannot read ", checkpoint_directory().string(), ": ", error.message());
  }
  const auto folders = std::views::values(by_step);
  return {folders.begin(), folders.end()};
}

fs::path RunFolder::newest_checkpoint() const {
  if (!fs::exists(config())) {
    refuse(path_.string(), " is not a run's folder or a checkpoint's: no config.txtpb or manifest");
  }
  const std::vector<fs::path> found = checkpoints();
  if (found.empty()) refuse(path_.string(), " has no complete checkpoint");
  return found.front();
}

void RunFolder::refuse_if_it_ever_saved() const {
  if (!fs::exists(sign_of_saving())) return;
  refuse(checkpoint_directory().string(),
         " once held a checkpoint, but has none now. Put one back, choose "
         "another output, or remove ",
         path_.string(), " to start again");
}

void RunFolder::store_config(const config::Run& run) const {
  write_atomically(config(), to_text(run));
}

void RunFolder::set_status(const char* status) const {
  write_atomically(path_ / "status", concat(status, "\n"));
}

void RunFolder::publish(const fs::path& partial, int64_t step) const {
  for (const fs::path& log : {metrics(), diagnostics()}) {
    if (fs::exists(log)) sync_path(log);
  }
  sync_path(partial);
  fs::rename(partial, checkpoint(step));
  sync_path(checkpoint_directory());
  const OutputFile sign(sign_of_saving(), OutputFile::Mode::kOpenOrCreate);
  sync_path(path_);
}

void RunFolder::name_best(const fs::path& checkpoint) const {
  write_atomically(best(),
                   (checkpoint_directory().filename() / checkpoint.filename()).string() + "\n");
}

fs::path RunFolder::set_aside(const fs::path& damaged) const {
  const std::string name = "damaged-" + damaged.filename().string();
  fs::path target = checkpoint_directory() / name;
  for (int copy = 2; fs::exists(target); ++copy)
    target = checkpoint_directory() / concat(name, "-", copy);
  fs::rename(damaged, target);
  return target;
}

void RunFolder::remove_partial_checkpoints() const {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint_directory(), ignored)) {
    if (entry.path().filename().string().starts_with("partial-")) fs::remove_all(entry, ignored);
  }
}

}  // namespace moiety
