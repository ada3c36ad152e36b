#pragma once

#include <map>
#include <optional>

#include "launcher/config/manifest.pb.h"
#include "launcher/config/run_folder.h"

namespace moiety {

// Which of a run's checkpoints stay: the newest, the best, and the last `checkpoint.keep` that are
// not interim. It goes by the manifests on the disk, since a save may have been dropped or damaged.
class Retention {
 public:
  struct Best {
    std::filesystem::path checkpoint;
    double score;
  };

  // `job` gives the settings and the measure for `best`. The best by any earlier measure stays too.
  explicit Retention(const checkpoint::Manifest& job);

  std::optional<Best> best(const RunFolder& folder);
  std::vector<std::filesystem::path> surplus(const RunFolder& folder);
  // Drops what it has read, after a manifest has changed.
  void forget() { known_.clear(); }

 private:
  struct Facts {
    bool interim = false;
    std::optional<double> score;
    std::string measure;  // the score's figure and data
  };
  std::map<std::string, Best> best_of_each_measure(const RunFolder& folder);
  const Facts& facts_of(const std::filesystem::path& checkpoint);

  config::Checkpoint settings_;
  std::string measure_;
  std::map<std::string, Facts> known_;  // by the folder's name
};

}  // namespace moiety
