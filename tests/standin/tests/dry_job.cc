#include "tests/standin/tests/dry_job.h"

#include <gtest/gtest.h>

#include <cmath>

#include "launcher/config/preferences.h"
#include "launcher/config/recipe.h"
#include "launcher/data/shares.h"
#include "launcher/diagnostics/diagnostics.h"
#include "launcher/job/reserve_memory.h"
#include "launcher/job/starting_weights.h"
#include "launcher/memory/teacher_memory.h"
#include "launcher/plan/layouts.h"
#include "launcher/plan/synthetic_data.h"
#include "runtime/base/random.h"
#include "tests/standin/core/queues.h"
#include "tests/standin/core/settings.h"
#include "tests/standin/cuda/identity.h"

namespace moiety::test {
namespace {

config::Hardware hardware_of(const DryCluster& cluster) {
  config::Hardware hardware;
  hardware.set_capability(cluster.capability);
  hardware.set_memory_gib(cluster.card_gib);
  hardware.set_ranks_per_host(cluster.ranks_per_host);
  return hardware;
}

class DrySettings {
 public:
  explicit DrySettings(const DryCluster& cluster) {
    standin::settings() = {.capability = cluster.capability,
                           .memory_gib = cluster.card_gib,
                           .dry = true,
                           .rank = cluster.rank,
                           .ranks = cluster.ranks,
                           .ranks_per_host = cluster.ranks_per_host};
    standin::tally() = {};
    standin::forget_gpu();
  }
  ~DrySettings() {
    standin::settings() = earlier_;
    standin::set_dry(false);
    standin::forget_gpu();
  }
  DrySettings(const DrySettings&) = delete;
  DrySettings& operator=(const DrySettings&) = delete;

 private:
  standin::Settings earlier_ = standin::settings();
};

// As long as it may be, with the largest item of each modality and documents of many lengths.
Batch fullest_sequence(const config::Run& run, uint64_t seed) {
  const int64_t length = run.data().sequence_length();
  Batch batch;
  batch.append(std::vector<int32_t>(length + 1));
  for (uint64_t draw = 0, row = 0; run.data().isolate_documents(); draw += 2) {
    row += 1 + random_bits(seed, draw) % (uint64_t{1} << random_bits(seed, draw + 1) % 13);
    if (std::cmp_greater_equal(row, length)) break;
    batch.breaks.push_back(static_cast<int64_t>(row));
  }
  add_synthetic_media(batch, run.model(), {});
  return batch;
}

// One side is as long as it may be, and the other mostly too. All their rows have targets.
Batch fullest_pair(const config::Run& run, uint64_t seed) {
  const uint64_t length = run.data().sequence_length();
  const uint64_t other = seed % 3 == 0 ? 1 + random_bits(seed, 0) % length : length;
  Batch batch;
  batch.append_pair(std::vector<int32_t>(length + 1), std::vector<int32_t>(other + 1), 1);
  return batch;
}

Purpose purpose_of(const config::Run& run) {
  return Purpose::training().with({.sides = uses_dpo(run) ? 2 : 1});
}

class DryJob {
 public:
  DryJob(const config::Run& run, const Backend& backend, const Resources& ranks,
         const MemoryPlan& memory_plan)
      : run_(run),
        model_(run, *backend.communicator, backend.precision, memory_plan),
        trainer_(run, with_any_teacher(ranks, memory_plan)) {
    trainer_.initialize_weights();
  }

  // With `moves`, a few experts have had most tokens, and this is a step at which the job looks.
  int64_t train(bool moves = false) {
    std::vector<Batch> batches{next_batch()};
    // A pipeline's memory depends on all its micro-batches, and a pair's on two.
    const size_t count =
        micro_batches_of({0, run_.train().global_batch()}, model_.replica(), model_.micro_batch)
            .size();
    while (model_.axes().pipeline > 1 && batches.size() < count) batches.push_back(next_batch());
    if (model_.group.options().pairs && batches.size() == 1) batches.push_back(next_batch());
    if (run_.diagnostics().every() > 0) Diagnosis(run_, model_, trainer_, 1, batches).finish();
    StepReport report = trainer_.compute_gradients(batches);
    for (std::vector<int64_t>& layer : report.expert_tokens) {
      for (int64_t& rows : layer)
        rows = std::llround(std::exp2(static_cast<double>(random_bits(2, draws_++) % 1000) / 100));
    }
    trainer_.apply_gradients(moves ? run_.parallel().rebalance_every() : 1, report);
    const auto moved = std::ranges::find(report.extras, "experts_moved",
                                         [](const auto& figure) { return figure.first; });
    return moved == report.extras.end() ? 0 : std::llround(moved->second);
  }

  void evaluate() {
    const Batch batch = next_batch();
    const Tensor states = model_.states(batch);
    for (const auto& loss : make_losses(run_)) {
      std::vector<Figure> figures = loss->figures();
      loss->before_validating(model_, batch);
      if (model_.has_head()) loss->validate(model_, model_.own_sequences(batch), states, figures);
    }
    if (!model_.has_head()) return;
    model_.decoder.head().likeliest_tokens(states,
                                           std::vector<int32_t>(smaller(128, states.rows())));
  }

  void begin_step(int64_t step) { trainer_.begin_step(step); }

 private:
  // As in `train`, it takes its memory before the gradients and the optimizer do.
  LocalModel& with_any_teacher(const Resources& ranks, const Choices& choices) {
    if (!has_teacher(run_)) return model_;
    const TeacherMemory memory(run_, ranks, choices.layout.axes());
    auto teacher =
        std::make_unique<LocalModel>(memory.run(), model_.communicator, model_.store.precision(),
                                     memory.choices_beside(choices));
    fill_starting_weights(memory.run(), teacher->store.value_slices());
    model_.teacher = std::move(teacher);
    return model_;
  }

  Batch next_batch() {
    Batch batch;
    for (int64_t index = 0; index < model_.micro_batch; ++index)
      batch.extend(uses_dpo(run_) ? fullest_pair(run_, draws_++)
                                  : fullest_sequence(run_, draws_++));
    if (!batch.has_pairs) return batch;
    for (const uint64_t key : batch.sequence_hashes()) model_.reference[key] = {};
    return batch;
  }

  const config::Run& run_;
  LocalModel model_;
  Trainer trainer_;
  uint64_t draws_ = 0;
};

void set_loads(double least, double most) {
  standin::settings().least_load = least;
  standin::settings().most_load = most;
}

}  // namespace

MemoryPlan plan_for(const config::Run& run, const DryCluster& cluster) {
  return plan_memory(run, resources_of(hardware_of(cluster), run, cluster.ranks), purpose_of(run));
}

MemoryUse planned_for_rank(const config::Run& run, const DryCluster& cluster,
                           const MemoryPlan& plan) {
  const Resources ranks = resources_of(hardware_of(cluster), run, cluster.ranks);
  return MemoryModel(run, ranks, purpose_of(run), plan.layout.axes(),
                     plan.layout.stage_of(cluster.rank))
      .use(plan, plan.load_limit);
}

config::Run laid_out_for(const config::Run& run, const DryCluster& cluster) {
  const config::Hardware hardware = hardware_of(cluster);
  return with_chosen_layout(run, &hardware, resources_of(hardware, run, cluster.ranks),
                            purpose_of(run));
}

DryFigures run_dry(config::Run run, const DryCluster& cluster) {
  const MemoryPlan plan = plan_for(run, cluster);
  const auto host_bytes =
      static_cast<double>(resources_of(hardware_of(cluster), run, cluster.ranks).host_bytes);
  run.mutable_memory()->set_host_budget_gib(host_bytes / (1 << 30));
  run.set_device(config::Run::CUDA);

  const DrySettings settings(cluster);
  World world;
  const Backend backend = start_backend(world, run);
  Device& device = *backend.device;
  const Resources ranks = survey_resources(run, backend);
  const MemoryPlan memory_plan = reserve_memory(run, backend, ranks, purpose_of(run));
  EXPECT_EQ(memory_plan.micro_batch, plan.micro_batch);
  EXPECT_EQ(memory_plan.memory.reserved(), plan.memory.reserved());
  const int64_t segments = device.counters().system_allocations;

  DryFigures figures{.reserved = device.pool().bytes_reserved()};
  DryJob job(run, backend, ranks, memory_plan);
  for (int step = 0; step < 2; ++step) job.train();
  figures.even_peak = device.pool().peak_bytes_in_use();
  figures.even = standin::tally();

  const double limit = memory_plan.load_limit;
  const std::array<std::pair<double, double>, 4> loads{{{0.97 * limit, 0.97 * limit},
                                                        {0, 1.5 * limit},
                                                        {cluster.ranks, cluster.ranks},
                                                        {0.7 * limit, limit}}};
  int64_t step = 1;
  for (int stage = 0; stage < stage_count(run); ++stage) {
    job.begin_step(step);
    if (!run.train().stages().empty()) step += run.train().stages(stage).steps();
    for (const auto& [least, most] : loads) {
      set_loads(least, most);
      figures.experts_moved += job.train(least < most);
      job.evaluate();
    }
  }
  set_loads(0.97 * limit, 0.97 * limit);
  job.train();
  figures.worst_peak = device.pool().peak_bytes_in_use();
  figures.later_segments = device.counters().system_allocations - segments;
  figures.at_end = standin::tally();
  return figures;
}

}  // namespace moiety::test
