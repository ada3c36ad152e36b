#include "absl/strings/str_format.h"
#include "launcher/commands/command.h"
#include "launcher/config/parse.h"
#include "launcher/config/preferences.h"
#include "launcher/config/run_folder.h"
#include "launcher/job/resolve.h"
#include "launcher/job/teacher.h"
#include "launcher/memory/axes.h"
#include "launcher/plan/plan_report.h"

namespace moiety {
namespace {

config::Run run_to_plan(const Arguments& arguments) {
  namespace fs = std::filesystem;
  fs::path path = arguments.operand(0);
  if (std::error_code unknown; fs::is_directory(path, unknown)) {
    path = fs::exists(path / "config.json") ? path / "config.json" : RunFolder(path).config();
  }
  if (!is_hf_config(path)) return read_config(path, arguments.overrides());
  config::Run run;
  run.mutable_model()->set_hf_config(path);
  for (const std::string& assignment : arguments.overrides()) apply_override(assignment, run);
  return run;
}

void print_plan(const Arguments& arguments) {
  constexpr int64_t kMost = 1 << 20;
  config::Run run = run_to_plan(arguments);
  resolve(run);
  Teacher::describe(run);
  const auto ranks = static_cast<int>(arguments.integer("ranks", 1, 1, kMost));
  if (const std::string objection = objection_to_axes(run, ranks); !objection.empty())
    refuse(objection);
  const std::string hardware =
      arguments.text("hardware", run.device() == config::Run::CPU ? "here" : "h100");
  const PlanRequest request{
      .run = run,
      .hardware = hardware_named(hardware, ranks),
      .ranks = ranks,
      .items = {arguments.integer("images", 1, 1, kMost), arguments.integer("clips", 1, 1, kMost),
                uses_dpo(run) ? 2 : 1},
      .by_kernel = arguments.has("kernels")};
  if (arguments.has("json")) {
    print_plan_as_json(request);
    return;
  }
  absl::PrintF("Hardware: %s\n", hardware);
  print_plan_as_text(request);
}

void run_plan(World& world, const Arguments& arguments) {
  world.on_leader("planning", [&] { print_plan(arguments); });
}

}  // namespace

extern const Command kPlanCommand{
    .name = "plan",
    .operands = {"CONFIG"},
    .summary = "Predict a run's memory, traffic and step time, and recommend a layout.",
    .details =
        "CONFIG may also be a run's folder, or a Hugging Face config.json or its folder. "
        "It reads no\n"
        "data and needs no GPU. docs/planning.md gives the method, and the fields of a hardware "
        "file.",
    .options =
        {{"ranks", "N", "ranks in the job (1)"},
         {"hardware", "NAME",
          "h100, h200, a100, b200, here (these cores) or a file (h100; here for device=CPU)"},
         {"images", "N", "the most images in a row of the data (1)"},
         {"clips", "N", "the most clips in a row of the data (1)"},
         {"kernels", nullptr, "also print the predicted step by kernel"},
         {"json", nullptr, "print one line of JSON"}},
    .run = run_plan};

}  // namespace moiety
