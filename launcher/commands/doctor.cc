#include <iostream>

#include "launcher/commands/command.h"
#include "launcher/doctor/examination.h"
#include "launcher/job/backend.h"
#include "launcher/job/resolve.h"

namespace moiety {
namespace {

void doctor(World& world, const Arguments& arguments) {
  config::Run run;
  world.together("reading the configuration", [&] {
    run = read_config(arguments.text("config", "/dev/null"), arguments.overrides());
    resolve(run);
  });
  const Backend backend = start_backend(world, run);
  const Record findings = examine(*backend.communicator, run, backend.precision);
  if (world.leads()) {
    std::cout << (arguments.has("json") ? findings.dump() + "\n" : findings_as_text(findings))
              << std::flush;
  }
  const Record& faults =
      findings[findings["wrong"].empty() && arguments.has("strict") ? "warnings" : "wrong"];
  if (!faults.empty()) throw AgreedFailure(faults.front().get<std::string>(), 1);
}

}  // namespace

extern const Command kDoctorCommand{
    .name = "doctor",
    .operands = {},
    .summary = "Check a job's ranks, GPUs, kernels and links.",
    .details =
        "Start it as you would start training. It exits with 1 if a rank computes or receives\n"
        "wrong numbers, and warns of a rank that is slow or has other libraries than the rest.\n"
        "It also says which path the model's experts and attention take, and why.\n"
        "Each key=value sets a field of the configuration, such as device=CPU.",
    .options = {{"config", "FILE", "the run whose device, precision and model to check"},
                {"json", nullptr, "print one line of JSON in place of the table"},
                {"strict", nullptr, "exit with 1 after a warning too"}},
    .run = doctor};

}  // namespace moiety
