#include "launcher/train/training_loop.h"

#include <cmath>
#include <iostream>

#include "launcher/checkpoint/checkpoint.h"
#include "launcher/checkpoint/run_folder.h"
#include "launcher/data/feed.h"
#include "launcher/train/evaluation.h"
#include "launcher/train/progress.h"
#include "launcher/train/trainer.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

class TrainingLoop {
 public:
  TrainingLoop(const TrainingInputs& inputs, LocalModel& model, int64_t micro_batch)
      : inputs_(inputs),
        run_(inputs.run),
        world_(model.world()),
        model_(model),
        micro_batch_(micro_batch),
        folder_(run_.output()),
        feed_(*inputs.training, world_, run_.train().global_batch(), micro_batch),
        trainer_(run_, model) {
    world_.together("setting the weights", [&] { trainer_.initialize_weights(); });
    model.store.device().compute().synchronize();
    world_.together("creating the run's folder", [&] {
      if (!world_.leads()) return;
      folder_.create(run_);
      metrics_ = std::make_unique<OutputFile>(folder_.metrics(), OutputFile::Mode::kCreateNew);
    });
  }

  void run() {
    const int64_t last = run_.train().steps();
    Progress progress(last);
    for (int64_t step = 1; step <= last; ++step) {
      const auto due = [&](int64_t every) {
        return step == last || (every > 0 && step % every == 0);
      };
      StepReport report = take_step(step);
      if (due(run_.train().eval_every()) && inputs_.validation->samples() > 0) {
        evaluate(model_, *inputs_.validation, micro_batch_).add_to(report);
      }
      if (world_.leads()) {
        metrics_->append(to_json_line(report));
        progress.show(report);
      }
      if (due(run_.checkpoint().every())) save(step);
    }
    if (world_.leads()) std::cout << "saved " << folder_.checkpoint(last).string() << std::endl;
  }

 private:
  StepReport take_step(int64_t step) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<Batch> batches;
    world_.together("reading training data", [&] { batches = feed_.batches_of(step); });
    StepReport report = trainer_.compute_gradients(batches);
    if (!std::isfinite(report.grad_norm) || !std::isfinite(report.loss)) {
      throw AgreedFailure(concat("the loss or its gradient is not finite at step ", step,
                                 ". Try a lower optimizer.learning_rate"),
                          1);
    }
    trainer_.apply_gradients(step, report);
    report.step_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return report;
  }

  void save(int64_t step) const {
    checkpoint::Manifest manifest;
    manifest.set_step(step);
    manifest.set_byte_tokens(inputs_.training->has_text());
    save_checkpoint(folder_.checkpoint(step), manifest, model_, trainer_.optimizer());
  }

  const TrainingInputs& inputs_;
  const config::Run& run_;
  const World& world_;
  LocalModel& model_;
  int64_t micro_batch_;
  RunFolder folder_;
  Feed feed_;
  Trainer trainer_;
  std::unique_ptr<OutputFile> metrics_;  // on the leading rank
};

}  // namespace

void run_training(const TrainingInputs& inputs, LocalModel& model, int64_t micro_batch) {
  TrainingLoop(inputs, model, micro_batch).run();
}

}  // namespace moiety
