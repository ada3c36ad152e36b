#include "launcher/bench/benchmarks.h"
#include "launcher/doctor/links.h"
#include "launcher/job/backend.h"
#include "launcher/report/page.h"

namespace moiety {

Benchmark bench_all_to_all(World& world, const config::Run& run, int64_t largest) {
  constexpr int64_t kKiB = 1024;
  const Backend backend = start_backend(world, run);
  if (largest == 0) largest = larger(kKiB, 4 * saturating_bytes(*backend.device) / world.size());
  world.together("planning the exchanges", [&] {
    if (world.size() == 1) refuse("all-to-all needs 2 or more ranks: run it under mpirun or srun");
    if (2 * largest * (world.size() - 1) > backend.device_bytes) {
      refuse("messages of ", largest, " bytes do not fit in memory. Give a smaller --largest");
    }
  });
  Record figures = describe_job(*backend.communicator, backend.precision);
  Curve curve{concat(world.size(), " ranks"), {}};
  for (int64_t bytes = kKiB;; bytes = smaller(4 * bytes, largest)) {
    const double seconds = all_to_all_seconds(*backend.communicator, bytes);
    const double rate = all_to_all_rate(world, bytes, seconds);
    figures["rows"].push_back({{"bytes", bytes}, {"seconds", seconds}, {"bytes_per_s", rate}});
    curve.points.emplace_back(static_cast<double>(bytes) / kKiB, rate / 1e9);
    if (bytes >= largest) break;
  }
  const char* size_name = "KiB to each peer";
  const char* rate_name = "GB/s out of each rank";
  return {.figures = figures,
          .text = table_of(figures["rows"], {{"bytes", size_name, 0, kKiB},
                                             {"seconds", "microseconds", 1, 1e-6},
                                             {"bytes_per_s", rate_name, 3, 1e9}}),
          .files = {{"all-to-all.html", plot_page("All-to-all on " + backend.device->description(),
                                                  size_name, rate_name, {curve})}}};
}

}  // namespace moiety
