#include <cmath>
#include <iostream>

#include "absl/strings/str_format.h"
#include "launcher/checkpoint/checkpoint.h"
#include "launcher/checkpoint/run_folder.h"
#include "launcher/commands/command.h"
#include "launcher/config/resolve.h"
#include "launcher/job/backend.h"
#include "launcher/job/memory.h"
#include "launcher/train/evaluation.h"
#include "launcher/train/progress.h"
#include "launcher/train/shares.h"
#include "launcher/train/trainer.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

// Everything that the user gave, checked before anything is written.
struct Inputs {
  config::Run run;
  std::vector<std::string> notices;
  std::unique_ptr<Dataset> training, validation;

  void read(const Arguments& arguments) {
    run = read_config(arguments.operand(0), arguments.overrides());
    notices = resolve(run);
    if (run.output().empty()) refuse("output is not set: name a folder for the run");
    if (run.data().train().empty()) refuse("data.train is not set: give data.train.path");
    training = std::make_unique<Dataset>(run.data().train(), run);
    validation = std::make_unique<Dataset>(run.data().validation(), run);
    RunFolder(run.output()).refuse_if_used();
  }
};

void introduce(const Inputs& inputs, const LocalModel& model, int64_t micro_batch) {
  const Placement& placement = model.group.placement();
  int64_t parameters = 0;
  for (const Parameter& parameter : model.store.all()) {
    if (!parameter.trained) continue;
    parameters += element_count(parameter.shape) * (parameter.of_experts() ? placement.experts() : 1);
  }
  const auto counted = [](int64_t count, const char* noun) {
    return concat(count, " ", noun, count == 1 ? "" : "s");
  };
  std::cout << counted(parameters, "parameter") << " in "
            << (model.store.precision() == DType::kBF16 ? "bf16" : "fp32") << " on "
            << counted(model.world().size(), "rank") << " of " << model.store.device().description()
            << ", with " << counted(placement.sets(), "set") << " of "
            << counted(placement.experts(), "expert") << " and micro-batches of " << micro_batch
            << "\n";
  for (const std::string& notice : inputs.notices) std::cout << "note: " << notice << "\n";
  std::cout.flush();
}

class TrainingLoop {
 public:
  TrainingLoop(const Inputs& inputs, LocalModel& model, int64_t micro_batch)
      : inputs_(inputs),
        run_(inputs.run),
        world_(model.world()),
        model_(model),
        micro_batch_(micro_batch),
        folder_(run_.output()),
        trainer_(run_, model) {
    trainer_.initialize_weights();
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
      const auto due = [&](int64_t every) { return step == last || (every > 0 && step % every == 0); };
      StepReport report = take_step(step);
      if (due(run_.train().eval_every()) && inputs_.validation->samples() > 0) {
        report.validation_loss = evaluate(model_, *inputs_.validation, micro_batch_).loss;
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
    const int64_t size = run_.train().global_batch();
    std::vector<Batch> batches;
    world_.together("reading training data", [&] {
      for (const Range part : micro_batches_of({(step - 1) * size, step * size}, world_, micro_batch_)) {
        batches.push_back(inputs_.training->training_batch(part));
      }
    });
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

  const Inputs& inputs_;
  const config::Run& run_;
  const World& world_;
  LocalModel& model_;
  int64_t micro_batch_;
  RunFolder folder_;
  Trainer trainer_;
  std::unique_ptr<OutputFile> metrics_;  // on the leading rank
};

void train(World& world, const Arguments& arguments) {
  Inputs inputs;
  world.together("reading the configuration", [&] { inputs.read(arguments); });
  const Backend backend = start_backend(world, inputs.run);
  LocalModel model(inputs.run, *backend.communicator, backend.precision);
  const int64_t micro_batch = choose_micro_batch(inputs.run, model, backend.memory_budget, true);
  if (world.leads()) introduce(inputs, model, micro_batch);
  TrainingLoop(inputs, model, micro_batch).run();
}

}  // namespace

Command train_command() {
  return {"train",
          {"CONFIG"},
          "Train a model.",
          "CONFIG is in protobuf text format, or JSON if it ends in .json. Each key=value\n"
          "overrides a field by its dotted path, such as optimizer.learning_rate=3e-4.\n"
          "docs/configuration.md lists the fields.",
          {},
          train};
}

}  // namespace moiety
