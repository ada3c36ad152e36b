#pragma once

#include <filesystem>

#include "launcher/config/config.pb.h"

namespace moiety {

// Where a run keeps what.
class RunFolder {
 public:
  explicit RunFolder(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path config() const { return path_ / "config.txtpb"; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  std::filesystem::path checkpoint(int64_t step) const;

  // Refuses a folder that holds no run, or no complete checkpoint.
  std::filesystem::path newest_checkpoint() const;

  void refuse_if_used() const;
  // Makes the folder and stores the configuration.
  void create(const config::Run& run) const;

 private:
  std::filesystem::path checkpoints() const { return path_ / "checkpoints"; }

  std::filesystem::path path_;
};

}  // namespace moiety
