#include <unistd.h>

#include <iostream>

#include "absl/strings/str_format.h"
#include "launcher/commands/command.h"
#include "launcher/doctor/known_answers.h"
#include "launcher/doctor/table.h"
#include "launcher/job/backend.h"
#include "launcher/job/reserve_memory.h"
#include "launcher/job/resolve.h"
#include "launcher/job/resources.h"
#include "launcher/job/teacher.h"
#include "launcher/memory/paths.h"
#include "launcher/memory/trainable.h"
#include "launcher/plan/layouts.h"
#include "launcher/stop/own_ranks.h"
#include "launcher/train/training_loop.h"
#include "parallel/comm/launch.h"
#include "runtime/base/readable.h"

namespace moiety {
namespace {

void note_how_to_stop(std::vector<std::string>& notices) {
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr || own_ranks_write_to_terminal()) return;
  notices.push_back(concat("to save and stop, run `kill -USR1 ", getpid(), "` on ", host_name(),
                           ". After Ctrl-C mpirun leaves about a second to save; "
                           "`moiety train --ranks N` leaves all the time it takes"));
}

void introduce(const TrainingInputs& inputs, const LocalModel& model, const Resources& resources) {
  const ExpertLayout& layout = model.group.layout();
  const ExecutionOptions& options = model.group.options();
  const ModelOutline outline(inputs.run.model());
  const int hosts = std::ranges::max(resources.hosts) + 1;
  std::cout << counted(outline.total_size(), "parameter") << " in "
            << precision_name(model.store.precision()) << " on " << counted(layout.ranks(), "rank")
            << (hosts > 1 ? concat(" on ", hosts, " hosts") : "") << " of "
            << model.store.device().description() << ", with "
            << (layout.experts() == 0
                    ? ""
                    : concat(counted(layout.experts(), "expert"), " in ",
                             counted(layout.ep_groups_in_stage(), "expert-parallel group"),
                             " and "))
            << "micro-batches of " << model.micro_batch << "\n";
  if (const std::string other = other_axes_as_text(layout.axes()); !other.empty())
    std::cout << other << "\n";
  const std::vector<Path> paths =
      paths_on(model.store.device(), inputs.run, model.store.precision(), model.micro_batch);
  std::cout << paths_as_text(paths) << "\n" << describe_data(inputs);
  if (options.recompute != ExecutionOptions::Recompute::kNothing) {
    std::cout << "note: backward recomputes "
              << (options.recompute == ExecutionOptions::Recompute::kBlocks ? "each block"
                                                                            : "the experts")
              << " (memory.recompute)\n";
  }
  if (options.resident_share < 1) {
    std::cout << "note: " << 100 * options.resident_share
              << "% of the experts stay on the device (memory.resident_share)\n";
  }
  const config::Lora& lora = inputs.run.lora();
  const TrainableCounts most = most_trainable(inputs.run, ModelOutline(inputs.run.model(), lora));
  if (most.frozen > 0 || is_on(lora)) {
    std::cout << "note: " << (is_on(lora) ? "with LoRA, " : "")
              << (inputs.run.train().stages_size() > 1 ? "at most " : "")
              << with_commas(std::llround(most.learning)) << (is_on(lora) ? "" : " of the")
              << " parameters learn, and the rest are frozen"
              << (lora.quantization() > config::Lora::NONE
                      ? ", with matrices in " + config::Lora::Quantization_Name(lora.quantization())
                      : "")
              << "\n";
  }
  for (const std::string& notice : inputs.notices) std::cout << "note: " << notice << "\n";
  std::cout.flush();
  inputs.training->warn();
  inputs.validation->warn();
}

// A CPU is not measured, so that the same command makes the same choices.
void train(World& world, const Arguments& arguments) {
  config::Run given;
  world.together("reading the configuration", [&] {
    if (const int ranks = ranks_asked_for(arguments).value_or(world.size());
        ranks != world.size()) {
      refuse("--ranks is ", ranks, ", but the launcher started ", world.size(),
             ". Use either --ranks, or mpirun or srun");
    }
    given = read_config(arguments.operand(0), arguments.overrides());
  });
  TrainingInputs inputs = open_training_inputs(world, given, true);
  if (runs_alone_in_larger_job()) {
    inputs.notices.emplace_back(
        "the Slurm job has several tasks, but this is one rank. Start moiety with srun --mpi=pmix "
        "or mpirun to use them all");
  }
  if (!given.train().has_global_batch() && inputs.run.train().global_batch() < world.size()) {
    inputs.notices.emplace_back(
        "train.global_batch is below the number of ranks, so some only run their experts");
  }
  note_how_to_stop(inputs.notices);
  Teacher teacher(world, inputs.run, inputs.training->has_text());
  const Backend backend = start_backend(world, inputs.run);
  require_right_answers(world, *backend.device, backend.precision);
  const Resources resources = survey_resources(inputs.run, backend);
  const Purpose purpose = Purpose::training(inputs.validation->samples_in_largest())
                              .with(inputs.training->most_items())
                              .with(inputs.validation->most_items());
  // The run keeps its own settings, so that a resume on other ranks chooses again.
  std::optional<config::Hardware> gpu;
  if (backend.gpu_capability > 0)
    gpu = hardware_named(hardware_like(*backend.device, backend.gpu_capability), 1);
  const config::Run laid_out =
      with_chosen_layout(inputs.run, gpu ? &*gpu : nullptr, resources, purpose);
  const MemoryPlan memory_plan = reserve_memory(laid_out, backend, resources, purpose);
  if (laid_out.parallel().SerializeAsString() != inputs.run.parallel().SerializeAsString())
    inputs.notices.push_back(concat("the job takes the layout ", settings_of(memory_plan.layout)));
  if (inputs.run.checkpoint().background() && !memory_plan.saves_in_background) {
    inputs.run.mutable_checkpoint()->set_background(false);
    inputs.notices.emplace_back(
        "training waits for each save: a copy of the state would not fit in memory");
  }
  if (memory_plan.load_limit < kLeastGoodLoad &&
      memory_plan.options.most_rows < ExecutionOptions().most_rows) {
    inputs.notices.push_back(
        absl::StrFormat("a layer that gives a rank over %.2f times the mean load goes in pieces, "
                        "which is slower (memory.load_limit)",
                        memory_plan.load_limit));
  }
  LocalModel model(inputs.run, *backend.communicator, backend.precision, memory_plan);
  if (world.leads()) introduce(inputs, model, resources);
  teacher.load_beside(model, laid_out, resources, memory_plan);
  run_training(inputs, model);
  // The watchdog cannot see into MPI_Finalize, where a rank that froze now would hold the others.
  alarm(static_cast<unsigned>(std::clamp(world.timeout_s(), 30.0, 1e6)));
}

}  // namespace

std::optional<int> ranks_asked_for(const Arguments& arguments) {
  constexpr int kMostOnAHost = 1024;
  if (!arguments.has("ranks")) return std::nullopt;
  return static_cast<int>(arguments.integer("ranks", 1, 1, kMostOnAHost));
}

extern const Command kTrainCommand{
    .name = "train",
    .operands = {"CONFIG"},
    .summary = "Train a model, or go on from the newest sound checkpoint in its output folder.",
    .details =
        "CONFIG is in protobuf text format, or JSON if it ends in .json, and may be left out.\n"
        "Each key=value overrides a field by its dotted path, such as train.steps=1000.\n"
        "docs/configuration.md lists the fields. Ctrl-C, SIGUSR1 or SIGTERM saves and stops.",
    .options = {{"ranks", "N", "start N ranks on this host, in place of mpirun"}},
    .run = train};

}  // namespace moiety
