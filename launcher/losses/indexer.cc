#include "launcher/losses/loss.h"
#include "model/config/architecture.h"
#include "model/config/attention.h"

namespace moiety {
namespace {

// What trains the indexers of sparse attention: a mean over tokens and the layers that have one.
class IndexerDivergence final : public Loss {
 public:
  explicit IndexerDivergence(const config::Run& run)
      : Loss({{"indexer_loss", run.loss().indexer()}}) {
    for (int layer = 0; layer < block_count(run.model()); ++layer)
      layers_ += selecting_layer(run.model(), layer) == layer ? 1 : 0;
  }

  double count(const Batch& batch) const override {
    return real(std::ssize(batch.tokens) * layers_);
  }
  LossTerm indexer_term() override { return totals[0]; }

 private:
  int64_t layers_ = 0;
};

}  // namespace

std::unique_ptr<Loss> indexer_loss(const config::Run& run) {
  return run.loss().indexer() > 0 ? std::make_unique<IndexerDivergence>(run) : nullptr;
}

}  // namespace moiety
