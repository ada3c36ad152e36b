#include <iostream>

#include "launcher/checkpoint/run_folder.h"
#include "launcher/commands/command.h"
#include "launcher/config/resolve.h"
#include "launcher/job/backend.h"
#include "launcher/job/memory.h"
#include "launcher/train/training_loop.h"

namespace moiety {
namespace {

TrainingInputs read_inputs(const Arguments& arguments) {
  config::Run run = read_config(arguments.operand(0), arguments.overrides());
  std::vector<std::string> notices = resolve(run);
  if (run.output().empty()) refuse("output is not set: name a folder for the run");
  if (run.data().train().empty()) refuse("data.train is not set: give data.train.path");
  auto training = std::make_unique<Dataset>(run.data().train(), run);
  auto validation = std::make_unique<Dataset>(run.data().validation(), run);
  RunFolder(run.output()).refuse_if_used();
  return {std::move(run), std::move(notices), std::move(training), std::move(validation)};
}

void introduce(const TrainingInputs& inputs, const LocalModel& model, int64_t micro_batch) {
  const Placement& placement = model.group.placement();
  int64_t parameters = 0;
  for (const Parameter& parameter : model.store.all()) {
    if (!parameter.trained) continue;
    parameters +=
        element_count(parameter.shape) * (parameter.of_experts() ? placement.experts() : 1);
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

void train(World& world, const Arguments& arguments) {
  TrainingInputs inputs;
  world.together("reading the configuration", [&] { inputs = read_inputs(arguments); });
  const Backend backend = start_backend(world, inputs.run);
  LocalModel model(inputs.run, *backend.communicator, backend.precision);
  const int64_t micro_batch = choose_micro_batch(inputs.run, model, backend.memory_budget, true);
  if (world.leads()) introduce(inputs, model, micro_batch);
  run_training(inputs, model, micro_batch);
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
