#include "launcher/checkpoint/checkpoint.h"

#include "tests/support/files.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

TEST(Checkpoint, SelectionBiasStaysFp32ThroughUpdatesSavingAndLoading) {
  const std::string key = "layers.0.router.selection_bias";
  const config::Run run = small_run(
      {"precision=BF16", "model.layers=1", "model.experts.count=2", "model.router.top_k=2"});
  Rig rig(run);
  rig.set(key, {1, 1});
  const std::vector<double> load{0, 5};
  for (int update = 0; update < 100; ++update) rig.model.decoder.update_selection_bias(load);
  const TempFolder folder;
  save_checkpoint(folder / "step-1", {}, rig.model, rig.trainer.optimizer());
  const Rig loaded(run);
  load_weights(folder / "step-1", loaded.model);
  EXPECT_TRUE(all_close(loaded.gather(StatePart::kWeights).at(key), {1.1, 0.9}, 1e-5));
}

}  // namespace
}  // namespace moiety::test
