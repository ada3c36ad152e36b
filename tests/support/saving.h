#pragma once

#include "launcher/checkpoint/saver.h"
#include "tests/support/rig.h"

namespace moiety::test {

// Saves the rig as step 1 of a run in `output`, and returns the checkpoint's folder. `meanwhile`
// runs between the start of the save and its end.
inline std::filesystem::path save(
    const Rig& rig, const std::filesystem::path& output,
    const std::function<void()>& meanwhile = [] {}) {
  std::filesystem::path folder;
  Saver saver(rig.run.checkpoint(), RunFolder(output), rig.model,
              [&](const Saver::Saved& saved) { folder = saved.folder; });
  checkpoint::Manifest manifest;
  manifest.set_step(1);
  saver.start(manifest, rig.trainer.optimizer());
  meanwhile();
  saver.finish();
  return folder;
}

}  // namespace moiety::test
