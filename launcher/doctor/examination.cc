#include "launcher/doctor/examination.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "launcher/doctor/known_answers.h"
#include "launcher/doctor/links.h"
#include "launcher/doctor/machine.h"
#include "launcher/doctor/random_tensor.h"
#include "launcher/job/resources.h"
#include "launcher/memory/paths.h"
#include "launcher/plan/probes.h"
#include "runtime/base/stopwatch.h"
#include "runtime/cpu/device.h"

namespace moiety {
namespace {

// The best of a few, since only a lasting loss of speed is a fault.
double best_gemm_flops(Device& device, DType precision) {
  const int64_t size = device.tiling().small_tasks ? 384 : 8192;
  return gemm_flops(random_tensor(device, precision, {size, size}, "a"),
                    random_tensor(device, precision, {size, size}, "b"),
                    {.rounds = 20, .place = 0});
}

// A rank's best link of each kind, which one slow partner does not lower.
void add_link_rates(Communicator& link, Record& own) {
  const std::vector<std::string> hosts = link.world().gather_to_all(host_name(), "naming hosts");
  for (const auto [partner, rate] : pair_rates(link, saturating_bytes(link.device()) / 4)) {
    const bool near = hosts[partner] == hosts[link.world().rank()];
    const char* key = near ? "host_link_bytes_per_s" : "network_bytes_per_s";
    own[key] = std::max(rate, own.value(key, 0.0));
  }
}

Record record_of(const std::vector<Path>& paths) {
  Record rows = Record::array();
  for (const Path& path : paths) {
    rows.push_back({{"part", path.part}, {"method", path.method}, {"why", path.why}});
  }
  return rows;
}

Record examine_rank(Communicator& link, const config::Run& run, DType precision) {
  const World& world = link.world();
  Device& device = link.device();
  Record own{{"rank", world.rank()},
             {"host", host_name()},
             {"cores", allowed_cores()},
             {"device", device.description()},
             {"memory_bytes", device.memory_bytes()}};
  if (const std::string uuid = gpu_uuid(device); !uuid.empty()) {
    own.update({{"gpu", uuid}, {"fast_paths", fast_paths(device)}});
  } else if (const auto* host = dynamic_cast<const cpu::CpuDevice*>(&device)) {
    own["fast_paths"] = concat("bf16 by ", name_of(host->bf16_method()));
  }
  own["libraries"] = library_versions();
  std::vector<std::string> wrong;
  world.together("testing the kernels", [&] {
    // First, while the libraries are as cold as they are when training starts.
    const Stopwatch stopwatch;
    const std::vector<std::string> at_start =
        wrong_answers(device, {precision}, Coverage::kStartUp);
    own["start_up_test_s"] = stopwatch.seconds();
    wrong = wrong_answers(device, {DType::kF32, DType::kBF16}, Coverage::kEverything);
    if (wrong.empty()) wrong = at_start;
  });
  own["kernels"] = wrong.empty() ? "right" : "WRONG";
  world.together("choosing paths",
                 [&] { own["paths"] = record_of(paths_on(device, run, precision)); });
  world.together("timing a GEMM", [&] { own["gemm_flops"] = best_gemm_flops(device, precision); });
  for (const int sender : garbled_senders(link)) {
    wrong.push_back(concat("a message from rank ", sender, " arrived changed"));
  }
  add_link_rates(link, own);
  own["wrong"] = wrong;
  return own;
}

std::string name_of_rank(const Record& row) {
  return concat("rank ", row.at("rank"), " on ", row.at("host").get<std::string>());
}

// Rank 0's paths, and those of any rank that differs.
std::string paths_of_ranks(const Record& ranks) {
  std::string text;
  for (const Record& row : ranks) {
    const bool first = text.empty();
    if (!first && row.at("paths") == ranks.front().at("paths")) continue;
    std::vector<Path> paths;
    for (const Record& path : row.at("paths")) {
      paths.push_back({path.at("part"), path.at("method"), path.at("why")});
    }
    text += concat(first ? "" : "but for " + name_of_rank(row) + ", ", paths_as_text(paths), "\n");
  }
  return text;
}

struct Speed {
  const char* key;
  const char* name;
  double least_share;  // of the median. Links vary more than arithmetic does
};

void add_slow_ranks(const Record& ranks, const Speed& speed, std::vector<std::string>& lines) {
  std::map<std::string, std::vector<double>> rates_by_device;
  for (const Record& row : ranks) {
    if (row.contains(speed.key)) rates_by_device[row.at("device")].push_back(row[speed.key]);
  }
  for (const Record& row : ranks) {
    if (!row.contains(speed.key)) continue;
    const double share = row[speed.key].get<double>() / median_of(rates_by_device[row["device"]]);
    if (share >= speed.least_share) continue;
    lines.push_back(absl::StrFormat("%s is slow: %s at %.0f%% of the median rank's speed",
                                    name_of_rank(row), speed.name, 100 * share));
  }
}

}  // namespace

Record examine(Communicator& link, const config::Run& run, DType precision) {
  const World& world = link.world();
  Record ranks = Record::array();
  std::vector<std::string> wrong;
  for (const std::string& text :
       world.gather_to_all(examine_rank(link, run, precision).dump(), "gathering the findings")) {
    ranks.push_back(Record::parse(text));
    for (const Record& line : ranks.back()["wrong"]) {
      wrong.push_back(concat(name_of_rank(ranks.back()), ": ", line.get<std::string>()));
    }
  }
  Record findings{{"wrong", wrong},
                  {"warnings", odd_ranks(ranks)},
                  {"precision", precision_name(precision)},
                  {"ranks", ranks}};
  if (world.size() > 1) {
    const int64_t bytes = round_up(saturating_bytes(link.device()) / world.size(), 1024);
    findings["all_to_all_bytes_per_s"] =
        all_to_all_rate(world, bytes, all_to_all_seconds(link, bytes));
  }
  return findings;
}

std::vector<std::string> odd_ranks(const Record& ranks) {
  std::vector<std::string> lines;
  for (const Speed& speed : {Speed{"gemm_flops", "it multiplies matrices", 0.75},
                             Speed{"host_link_bytes_per_s", "it sends within its host", 0.5},
                             Speed{"network_bytes_per_s", "it sends to other hosts", 0.5}}) {
    add_slow_ranks(ranks, speed, lines);
  }
  const Record& first = ranks.front().at("libraries");
  for (const Record& row : ranks) {
    for (const auto& library : row.at("libraries").items()) {
      const std::string expected = first.value(library.key(), "none");
      if (library.value() == expected) continue;
      lines.push_back(concat(name_of_rank(row), " has ", library.key(), " ",
                             library.value().get<std::string>(), ", but rank 0 has ", expected));
    }
  }
  return lines;
}

std::string findings_as_text(const Record& findings) {
  const Record& ranks = findings.at("ranks");
  std::string text = table_of(ranks, {{"rank", "rank"},
                                      {"host", "host"},
                                      {"cores", "cores"},
                                      {"device", "device"},
                                      {"gpu", "GPU"},
                                      {"fast_paths", "fast paths"},
                                      {"kernels", "kernels"},
                                      {"gemm_flops", "GEMM TFLOP/s", 3, 1e12},
                                      {"host_link_bytes_per_s", "in host GB/s", 2, 1e9},
                                      {"network_bytes_per_s", "across hosts GB/s", 2, 1e9}});
  std::vector<std::string> libraries;
  for (const auto& library : ranks.front().at("libraries").items()) {
    libraries.push_back(concat(library.key(), " ", library.value().get<std::string>()));
  }
  text += concat("\nlibraries: ", absl::StrJoin(libraries, ", "), "\n");
  text += paths_of_ranks(ranks);
  if (findings.contains("all_to_all_bytes_per_s")) {
    absl::StrAppendFormat(&text, "all-to-all: %.2f GB/s out of each rank\n",
                          findings["all_to_all_bytes_per_s"].get<double>() / 1e9);
  }
  for (const Record& line : findings["warnings"])
    text += "warning: " + line.get<std::string>() + "\n";
  for (const Record& line : findings["wrong"]) text += "wrong: " + line.get<std::string>() + "\n";
  if (findings["wrong"].empty() && findings["warnings"].empty()) text += "Nothing is wrong.\n";
  return text;
}

}  // namespace moiety
