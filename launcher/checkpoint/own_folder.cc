#include "launcher/checkpoint/own_folder.h"

#include <random>

#include "launcher/tokenizer/tokenizer_files.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {

OwnFolder::OwnFolder(const config::Run& run, const World& world)
    : run_(run),
      job_(world.broadcast(concat(std::hex, std::random_device()()), 0, "naming the job")),
      folder_(run.output()) {
  world.together("locking the run's folder", [&] {
    if (!world.leads()) return;
    follow(folder_);
    first_place_ = std::filesystem::canonical(folder_.path());
  });
}

void OwnFolder::follow(const RunFolder& folder) {
  lock_ = std::make_unique<OpenPath>(folder.lock());
  folder_ = folder;
}

bool OwnFolder::is_own(const RunFolder& folder) const {
  std::error_code gone;
  return std::filesystem::equivalent(folder.lock(), lock_->path(), gone);
}

RunFolder OwnFolder::locate() {
  const std::lock_guard lock(mutex_);
  if (is_own(folder_)) return folder_;
  const RunFolder renamed(std::filesystem::read_symlink(lock_->path()).parent_path());
  if (is_own(renamed)) return folder_ = renamed;

  const RunFolder refuge(concat(first_place_.string(), "-rescued-", job_));
  make_folder(refuge.path());
  write_atomically(refuge.lock(), "");
  refuge.store_config(run_);
  keep_tokenizer(run_.model(), refuge.path());
  follow(refuge);
  lost_ = true;
  return folder_;
}

bool OwnFolder::was_lost() {
  const std::lock_guard lock(mutex_);
  return lost_;
}

}  // namespace moiety
