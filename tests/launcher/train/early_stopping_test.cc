#include "launcher/train/early_stopping.h"

#include "tests/support/recipe_rig.h"

namespace moiety::test {
namespace {

// The step at which it stops, or 0. It is saved and restored before each evaluation.
int64_t stopping_step(const std::string& train, const std::string& key, const Row& values) {
  const config::Run run = small_recipe("train { eval_every: 1 " + train + " }");
  checkpoint::RecipeState state;
  StepReport report;
  for (const double value : values) {
    EarlyStopping stopping(run);
    stopping.restore(state);
    report.validation_loss = -static_cast<double>(++report.step);
    report.extras = {{key, value}};
    stopping.after_evaluation(report);
    if (!stopping.reason_to_stop().empty()) return report.step;
    stopping.save(state);
  }
  return 0;
}

TEST(EarlyStop, ComesWhenAnyWatchedFigureStopsImproving) {
  const Row dip{5, 4, 4.5, 3.9, 4, 3.95, 1};
  EXPECT_EQ(stopping_step("early_stopping { patience: 2 }", "validation_image_loss", dip), 6);
  EXPECT_EQ(stopping_step("early_stopping { patience: 3 }", "validation_image_loss", dip), 0);
  EXPECT_EQ(
      stopping_step("early_stopping { patience: 2 min_change: 0.2 }", "validation_loss/a", dip), 4);
  EXPECT_EQ(stopping_step("early_stopping { patience: 2 }", "validation_accuracy/loss", dip), 0);
  EXPECT_EQ(
      stopping_step(R"(early_stopping { patience: 2 watch: "*acc*" })", "validation_accuracy", dip),
      3);
  EXPECT_EQ(stopping_step("early_stopping { patience: 1 } stages { steps: 3 } stages { steps: 9 }",
                          "validation_audio_loss", dip),
            5);
}

}  // namespace
}  // namespace moiety::test
