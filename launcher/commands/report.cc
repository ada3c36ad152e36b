#include <algorithm>
#include <iostream>

#include "launcher/commands/command.h"
#include "launcher/config/run_folder.h"
#include "launcher/report/page.h"
#include "launcher/report/run_digest.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

void add_runs(const fs::path& folder, int levels, std::vector<fs::path>& runs) {
  std::error_code unknown;
  if (fs::exists(RunFolder(folder).metrics(), unknown)) {
    runs.push_back(folder);
  } else if (levels > 0) {
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, unknown)) {
      if (entry.is_directory(unknown)) add_runs(entry, levels - 1, runs);
    }
  }
}

// The runs in a folder and up to three levels below it, by name; or else the folder itself.
std::vector<fs::path> runs_in(const fs::path& folder) {
  std::vector<fs::path> runs;
  add_runs(folder, 3, runs);
  std::ranges::sort(runs);
  return runs.empty() ? std::vector{folder} : runs;
}

void write_report(const Arguments& arguments) {
  StepRange steps;
  steps.first = arguments.integer("from", steps.first, 0, steps.last);
  steps.last = arguments.integer("to", steps.last, steps.first, steps.last);
  const fs::path output =
      arguments.text("output", RunFolder::around(arguments.operand(0)).path() / "report.html");
  // A slip of the hand must not replace a log or a configuration.
  if (output.extension() != ".html" && output.extension() != ".htm") {
    refuse("--output needs a name that ends in .html, not ", output.string());
  }

  PageData runs = PageData::array();
  for (const std::string& given : arguments.plain_words()) {
    for (const fs::path& folder : runs_in(given)) {
      runs.push_back(digest_run(folder, steps));
      for (const PageData& note : runs.back()["notes"]) {
        std::cerr << "note: " << note.get<std::string>() << "\n";
      }
    }
  }
  if (output.has_parent_path()) make_folder(output.parent_path());
  write_atomically(output, report_page(runs));
  std::cout << "wrote " << output.string() << std::endl;
}

void run_report(World& world, const Arguments& arguments) {
  world.on_leader("writing the report", [&] { write_report(arguments); });
}

}  // namespace

extern const Command kReportCommand{
    .name = "report",
    .operands = {"RUN"},
    .summary = "Write one HTML page that plots a run, or compares several.",
    .details =
        "RUN may also be a folder of runs. The page needs no network. A run may still be "
        "training.\n"
        "docs/monitoring.md describes the charts.",
    .options = {{"output", "FILE", "where to write it (report.html in the first RUN)"},
                {"from", "STEP", "leave out earlier steps, to see the rest in more detail"},
                {"to", "STEP", "leave out later steps"}},
    .run = run_report,
    .further_words = "[RUN ...]"};

}  // namespace moiety
