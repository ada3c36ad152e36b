#include "launcher/bench/benchmarks.h"
#include "launcher/bench/synthetic_training.h"
#include "launcher/job/resources.h"
#include "launcher/report/page.h"

namespace moiety {
namespace {

constexpr std::array kSweeps{"strong", "weak"};

// Runs `action` on the job's first `count` ranks, while the rest sleep.
void on_first_ranks(World& world, int count, const std::function<void(World&)>& action) {
  if (world.size() == 1) return action(world);
  MPI_Comm first = MPI_COMM_NULL;
  MPI_Comm_split(world.handle(), world.rank() < count ? 0 : MPI_UNDEFINED, 0, &first);
  std::exception_ptr failure;
  if (first != MPI_COMM_NULL) {
    try {
      World part(first);
      action(part);
    } catch (const AgreedFailure& agreed) {
      failure = agreed.exit_status() == 2 ? std::make_exception_ptr(InputError(agreed.what()))
                                          : std::current_exception();
    }
    MPI_Comm_free(&first);
  }
  // The working ranks have timeouts of their own, and may take any time.
  const double timeout_s = world.timeout_s();
  world.set_timeout_s(std::numeric_limits<double>::infinity());
  world.together("a point of the sweep", [&] {
    if (failure) std::rethrow_exception(failure);
  });
  world.set_timeout_s(timeout_s);
}

// Adds a row to each sweep. The batch of a weak sweep grows to the configured one on `all` ranks.
void measure_point(World& part, const config::Run& run, int all, int repeats, Record& figures) {
  const Backend backend = start_backend(part, run);
  figures.update(describe_job(*backend.communicator, backend.precision));
  const int64_t strong = run.train().global_batch();
  const std::array<int64_t, 2> batches{strong, divide_up(strong, all) * part.size()};
  Record row;
  for (size_t sweep = 0; sweep < kSweeps.size(); ++sweep) {
    if (sweep == 0 || batches[sweep] != strong) {
      config::Run sized = run;
      sized.mutable_train()->set_global_batch(static_cast<int32_t>(batches[sweep]));
      row = SyntheticTraining(sized, backend).time(repeats);
    }
    figures[kSweeps[sweep]].push_back(row);
  }
}

// Adds each row's efficiency, against the fewest ranks that ran.
Curve add_efficiency(const char* sweep, Record& rows) {
  const double base = rows.front()["flops_per_rank"];
  Curve curve{sweep, {}};
  for (Record& row : rows) {
    const double efficiency = row["flops_per_rank"].get<double>() / base;
    row["efficiency"] = efficiency;
    curve.points.emplace_back(row["ranks"].get<double>(), 100 * efficiency);
  }
  return curve;
}

}  // namespace

Benchmark bench_scaling(World& world, const config::Run& run, int repeats) {
  // The thread count is fixed, or a few ranks would take the cores of those that sleep.
  config::Run fixed = run;
  const int threads = thread_share(world);
  if (!run.parallel().has_threads()) fixed.mutable_parallel()->set_threads(threads);

  Record figures{{"skipped", Record::array()}};
  std::string notes;
  for (int count = 1;; count = std::min(2 * count, world.size())) {
    try {
      on_first_ranks(world, count, [&](World& part) {
        measure_point(part, fixed, world.size(), repeats, figures);
      });
    } catch (const AgreedFailure& refusal) {
      // A model may need more ranks than the first points have.
      if (refusal.exit_status() != 2 || count == world.size()) throw;
      figures["skipped"].push_back({{"ranks", count}, {"reason", refusal.what()}});
      notes += concat("skipped ", count, " of the ranks: ", refusal.what(), "\n");
    }
    if (count == world.size()) break;
  }
  if (!world.leads()) return {};

  std::vector<Curve> curves;
  std::string text;
  for (const char* sweep : kSweeps) {
    curves.push_back(add_efficiency(sweep, figures[sweep]));
    text += concat(text.empty() ? "" : "\n", sweep, " scaling\n",
                   table_of(figures[sweep], {{"ranks", "ranks"},
                                             {"global_batch", "batch"},
                                             {"step_s", "step s", 4},
                                             {"tokens_per_s", "tokens/s"},
                                             {"flops_per_rank", "TFLOP/s a rank", 3, 1e12},
                                             {"exposed_comm_s", "exposed comm s", 4},
                                             {"rank_load", "rank load", 2},
                                             {"efficiency", "efficiency %", 0, 0.01}}));
  }
  const auto& points = curves.front().points;
  curves.push_back({"ideal", {{points.front().first, 100}, {points.back().first, 100}}, true});
  return {figures,
          text + notes,
          {{"scaling.html", plot_page("Scaling on " + figures["device"].get<std::string>(), "ranks",
                                      "Efficiency, %", curves)}}};
}

}  // namespace moiety
