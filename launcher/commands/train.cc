#include <unistd.h>

#include <iostream>

#include "launcher/commands/command.h"
#include "launcher/config/resolve.h"
#include "launcher/diagnose/known_answers.h"
#include "launcher/job/backend.h"
#include "launcher/job/memory.h"
#include "launcher/train/training_loop.h"
#include "parallel/launch.h"

namespace moiety {
namespace {

TrainingInputs read_inputs(const Arguments& arguments) {
  config::Run run = read_config(arguments.operand(0), arguments.overrides());
  const bool schedule_length_given = run.optimizer().has_schedule_steps();
  std::vector<std::string> notices = resolve(run);
  if (run.output().empty()) refuse("output is not set: name a folder for the run");
  if (run.data().train().empty()) refuse("data.train is not set: give data.train.path");
  auto training = std::make_unique<Dataset>(run.data().train(), run);
  auto validation = std::make_unique<Dataset>(run.data().validation(), run);
  if (runs_alone_in_larger_job()) {
    notices.emplace_back(
        "the Slurm job has several tasks, but this is one rank. Start moiety with srun --mpi=pmix "
        "or mpirun to use them all");
  }
  return {std::move(run), std::move(notices), std::move(training), std::move(validation),
          schedule_length_given};
}

int64_t parameter_count(const LocalModel& model) {
  int64_t count = 0;
  for (const Parameter& parameter : model.store.all()) {
    if (!parameter.trained) continue;
    count += element_count(parameter.shape) *
             (parameter.of_experts() ? model.group.placement().experts() : 1);
  }
  return count;
}

// On the CPU, the copy that a background save writes from takes memory from the model.
int64_t budget_beside_saving(TrainingInputs& inputs, const LocalModel& model,
                             const Backend& backend) {
  if (!backend.uses_host_memory || !inputs.run.checkpoint().background())
    return backend.memory_budget;
  const int64_t copy =
      divide_up(parameter_count(model) * 3 * size_of(DType::kF32), model.world().size());
  const bool fits = state_bytes(model, true) + 2 * copy <= backend.memory_budget;
  if (model.world().minimum(fits ? 1 : 0, "planning memory") == 1)
    return backend.memory_budget - copy;
  inputs.run.mutable_checkpoint()->set_background(false);
  inputs.notices.emplace_back(
      "training waits for each save: a copy of the state would not fit in memory");
  return backend.memory_budget;
}

void introduce(const TrainingInputs& inputs, const LocalModel& model, int64_t micro_batch) {
  const Placement& placement = model.group.placement();
  const auto counted = [](int64_t count, const char* noun) {
    return concat(count, " ", noun, count == 1 ? "" : "s");
  };
  std::cout << counted(parameter_count(model), "parameter") << " in "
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
  require_right_answers(world, *backend.device, backend.precision);
  LocalModel model(inputs.run, *backend.communicator, backend.precision);
  const int64_t budget = budget_beside_saving(inputs, model, backend);
  const int64_t micro_batch = choose_micro_batch(inputs.run, model, budget, true);
  if (world.leads()) introduce(inputs, model, micro_batch);
  run_training(inputs, model, micro_batch);
  // The watchdog cannot see into MPI_Finalize, where a rank that froze now would hold the others.
  alarm(static_cast<unsigned>(std::clamp(world.timeout_s(), 30.0, 1e6)));
}

}  // namespace

Command train_command() {
  return {"train",
          {"CONFIG"},
          "Train a model, or go on from the newest sound checkpoint in its output folder.",
          "CONFIG is in protobuf text format, or JSON if it ends in .json. Each key=value\n"
          "overrides a field by its dotted path, such as optimizer.learning_rate=3e-4.\n"
          "docs/configuration.md lists the fields. SIGUSR1, SIGTERM or SIGINT saves and stops.",
          {},
          train};
}

}  // namespace moiety
