// The lifetime of parameters in a pass.
#include <gmock/gmock.h>
#include <set>

#include "tests/support/ranks_fixture.h"

namespace moiety::test {
namespace {

// Like fully sharded weights: a unit has values only from its fetch to its release, and each time
// in new memory.
class Lender final : public ParameterKeeper {
 public:
  explicit Lender(ParameterStore& store) : ParameterKeeper(store) {
    for (const Parameter& parameter : store.all())
      kept_.push_back(download(parameter.working.value));
    for (int unit = 0; unit <= store.all().back().unit; ++unit) release(unit);
  }

  void acquire(const Parameter& parameter, bool /*with_gradient*/) override {
    if (!lent_.contains(parameter.unit)) unannounced.insert(parameter.name);
    prefetch(parameter.unit, false);
  }

  void prefetch(int unit, bool /*with_gradients*/) override {
    if (unit > store_.all().back().unit || !lent_.insert(unit).second) return;
    most_lent = std::max(most_lent, lent_.size());
    for (Parameter& parameter : store_.all()) {
      if (parameter.unit != unit) continue;
      const Tensor old = spoiled_.emplace_back(parameter.working.value);
      parameter.working.value =
          upload(old.device(), kept_[parameter.index], old.shape(), old.dtype());
    }
  }

  void release(int unit) override {
    lent_.erase(unit);
    for (const Parameter& parameter : store_.all()) {
      if (parameter.unit == unit) overwrite(parameter.working.value, Row(parameter.size(), NAN));
    }
  }

  void flush() override { EXPECT_THAT(lent_, testing::IsEmpty()); }

  std::set<std::string> unannounced;
  size_t most_lent = 0;

 private:
  std::vector<Row> kept_;
  std::set<int> lent_;
  std::vector<Tensor> spoiled_;
};

TEST_F(Ranks, APassHoldsEachUnitOnlyWhileItUsesIt) {
  const Settings model{"model.layers=6", "model.dense.layers=2", "model.norm.placement=SANDWICH",
                       "model.attention.qk_norm=PER_HEAD"};
  for (const char* setting :
       {"memory.recompute=NOTHING", "memory.recompute=BLOCKS", "parallel.overlap=false"}) {
    on_ranks(2, [&](MPI_Comm ranks) {
      Rig plain(small_run(model + setting), ranks);
      Rig lending(plain.run, ranks);
      Lender lender(lending.model.store);
      const Samples samples = random_samples(plain.run, {5, 4, 6, 3}, 1);
      EXPECT_EQ(lending.gradients(samples).terms, plain.gradients(samples).terms);
      EXPECT_TRUE(lending.gather(kGradients) == plain.gather(kGradients));
      EXPECT_THAT(lender.unannounced, testing::IsEmpty());
      EXPECT_LE(lender.most_lent, 3U) << setting;
    });
  }
}

}  // namespace

}  // namespace moiety::test
