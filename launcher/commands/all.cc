#include "launcher/commands/command.h"

namespace moiety {

// Each is defined in the file of its name.
Command train_command();
Command eval_command();
Command generate_command();
Command features_command();
Command export_command();
Command report_command();
Command plan_command();
Command doctor_command();
Command bench_command();

const std::vector<Command>& all_commands() {
  static const std::vector<Command> kCommands{
      train_command(),  eval_command(), generate_command(), features_command(), export_command(),
      report_command(), plan_command(), doctor_command(),   bench_command()};
  return kCommands;
}

}  // namespace moiety
