#pragma once

#include "launcher/checkpoint/run_lock.h"
#include "launcher/checkpoint/saver.h"
#include "tests/support/rig.h"

namespace moiety::test {

// Saves the rig as step 1 of a run in `output`, and returns the checkpoint's folder. `meanwhile`
// runs between the start of the save and its end.
inline std::filesystem::path save(
    const Rig& rig, const std::filesystem::path& output,
    const std::function<void()>& meanwhile = [] {}) {
  std::filesystem::path folder;
  checkpoint::Manifest manifest;
  *manifest.mutable_run() = rig.run;
  manifest.mutable_run()->set_output(output);
  const RunLock lock(RunFolder(output), rig.model.world());
  OwnFolder own(manifest.run(), rig.model.world());
  Saver saver(manifest, own, rig.trainer.optimizer(),
              [&](const Saver::Saved& saved) { folder = saved.folder; });
  manifest.set_step(1);
  saver.start(manifest, Saver::Occasion::kBesideTraining);
  meanwhile();
  saver.finish();
  return folder;
}

}  // namespace moiety::test
