#pragma once

#include "launcher/checkpoint/manifest.pb.h"
#include "launcher/job/backend.h"
#include "launcher/job/local_model.h"

namespace moiety {

// The newest weights of a run, loaded onto this job's ranks, which need not be as many as trained
// it. All ranks construct it together.
struct StoredRun {
  StoredRun(World& world, const std::string& folder, const std::vector<std::string>& overrides);

  config::Run run;
  checkpoint::Manifest manifest;
  Backend backend;
  std::unique_ptr<LocalModel> model;
  int64_t micro_batch = 1;
};

}  // namespace moiety
