// An optimizer that the rest of the program has never heard of.
#include <gmock/gmock.h>
#include <numeric>
#include "launcher/step/objective.h"
#include "tests/support/ranks_fixture.h"

namespace moiety::test {
namespace {

// Momentum, scaled to norm 1 for each matrix. Vectors take a plain step, and have no state.
class NormalizedMomentum final : public Optimizer {
 public:
  std::vector<std::string> state_of(const Parameter& parameter) const override {
    return needs_whole_matrices(parameter) ? Settings{"momentum"} : Settings{};
  }
  bool needs_whole_matrices(const Parameter& parameter) const override {
    return parameter.shape.size() > 1;
  }

  void apply(const std::vector<Update>& updates) const override {
    for (const Update& update : updates) {
      if (update.state.empty() || update.weights.size() < element_count(update.parameter->shape)) {
        apply_one(update);
        continue;
      }
      for (const Range own : matrices_of(*update.parameter)) {
        apply_one({update.parameter,
                   update.step,
                   update.weights.elements(own),
                   update.gradients.elements(own),
                   {},
                   {update.state[0].elements(own)}});
      }
    }
  }

  static void apply_one(const Update& update) {
    Row direction = download(update.gradients);
    double norm = 1;
    if (!update.state.empty()) {
      EXPECT_THAT(matrices_of(*update.parameter),
                  testing::Contains(testing::Property(&Range::size, update.weights.size())));
      direction = reference::add(direction, download(update.state[0]), 0.9);
      overwrite(update.state[0], direction);
      norm = 1e-3 + std::sqrt(std::inner_product(direction.begin(), direction.end(),
                                                 direction.begin(), 0.0));
    }
    overwrite(update.weights, reference::add(download(update.weights), direction,
                                             -update.step.learning_rate / norm));
    update.gradients.clear();
  }
};

// Three steps, between which two experts change ranks.
Weights trained(const Settings& settings, MPI_Comm ranks) {
  const Rig rig(small_run(settings), ranks);
  LocalModel model(rig.run, rig.model.communicator, DType::kF32,
                   {rig.model.group.layout(), rig.model.group.options()});
  const NormalizedMomentum rule;
  ShardedOptimizer optimizer(model.group, rule);
  EXPECT_THAT(optimizer.saved_parts(), testing::ElementsAre(kWeights, "momentum"));
  for (const Slice& slice : model.store.value_slices()) initialize(slice, 1);
  for (int step = 1; step <= 3; ++step) {
    const Batch whole = batch_of(random_samples(rig.run, {7, 5, 6, 4}, step));
    const Batch own = whole.part(Range{0, 4}.part(rig.world.rank(), rig.world.size()));
    Objective objective(make_losses(rig.run), model, {own}, 1);
    Tape tape;
    objective.forward(tape, own);
    optimizer.backward(tape, true);
    optimizer.update({.number = step, .learning_rate = 0.05});
    std::vector<ExpertPlacement> moved = model.group.placements();
    if (rig.world.size() > 1) std::swap(moved[0].slots[0][step - 1], moved[0].slots[1][0]);
    EXPECT_EQ(optimizer.move_experts(moved), rig.world.size() > 1 ? 2 : 0);
  }
  Weights state;
  for (const std::string& part : optimizer.saved_parts()) {
    for (auto& [key, values] : gather(optimizer, part)) state[concat(part, " ", key)] = values;
  }
  return state;
}

TEST_F(Ranks, AnOptimizerGetsWholeMatricesAndItsOwnStateInAnyLayout) {
  for (const char* setting : {"parallel.expert=2", "memory.resident_share=0.5"}) {
    on_ranks(4, [&](MPI_Comm ranks) {
      const Weights spread = trained({"parallel.expert=2", setting}, ranks);
      const Weights alone = trained({}, MPI_COMM_SELF);
      EXPECT_TRUE(alone.contains("momentum layers.1.experts.6.up"));
      EXPECT_FALSE(alone.contains("momentum final_norm"));
      for (const auto& [key, values] : alone)
        EXPECT_TRUE(all_close(spread.at(key), values, 2e-5)) << key;
    });
  }
}

}  // namespace

}  // namespace moiety::test
