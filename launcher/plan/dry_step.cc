#include "launcher/plan/dry_step.h"

#include "launcher/config/gpu_settings.h"
#include "launcher/config/preferences.h"
#include "launcher/config/recipe.h"
#include "launcher/memory/pass_memory.h"
#include "launcher/memory/paths.h"
#include "launcher/plan/dry_device.h"
#include "launcher/plan/synthetic_data.h"
#include "launcher/step/trainer.h"

namespace moiety {
namespace {

class NoLink final : public Communicator {
 public:
  using Communicator::Communicator;

 private:
  void post(Exchange /*messages*/) override {}
};

// For one of so many ranks that share the experts.
config::Run with_share_of_experts(config::Run run, int64_t peers) {
  config::Experts& experts = *run.mutable_model()->mutable_experts();
  if (peers == 1 || experts.count() == 0) return run;
  config::Router& router = *run.mutable_model()->mutable_router();
  experts.set_count(
      static_cast<int32_t>(larger(router.top_k(), divide_up(experts.count(), peers))));
  experts.clear_reserved();
  router.set_groups(1);
  router.set_top_groups(1);
  return run;
}

Choices alone(const config::Run& run, int64_t micro_batch, ExecutionOptions options) {
  const ExecutionOptions usual;
  options.pairs = usual.pairs;
  options.chunks = usual.chunks;
  options.most_rows = usual.most_rows;
  options.resident_share = usual.resident_share;
  return {{{0}, run.model().experts().count(), 0, 0}, options, micro_batch};
}

std::optional<AttentionLimits> attention_library(const config::Run& run, int capability) {
  const cuda::FastPaths paths = fast_paths_of(run.gpu());
  if (capability == 0 || !paths.attention_obstacle(GpuKind{}.libraries).empty()) return {};
  return paths.attention_limits(capability);
}

int64_t start_of_dearest_stage(const config::Run& run) {
  const auto stages = trainable_in_stages(run, ModelOutline(run.model(), run.lora()));
  const auto dearest = std::ranges::max_element(stages, {}, &TrainableCounts::learning);
  int64_t step = 1;
  for (int stage = 0; stage < dearest - stages.begin(); ++stage)
    step += run.train().stages(stage).steps();
  return step;
}

class DryJob {
 public:
  DryJob(const config::Run& run, Communicator& link, DType precision, const Choices& choices,
         ItemCounts items)
      : run_(run),
        items_(items),
        model_(run, link, precision, alone(run, choices.micro_batch, choices.options)),
        trainer_(run, model_) {
    if (has_teacher(run)) {
      teacher_ = with_share_of_experts(teacher_run(run), choices.layout.ep_group(0).size());
      model_.teacher = std::make_unique<LocalModel>(teacher_, link, precision,
                                                    alone(teacher_, choices.micro_batch, {}));
    }
    trainer_.begin_step(step_);
  }

  DryStep take(int64_t sequences) {
    // Micro-batches have one of two sizes, and the last is a large one.
    const int64_t count = divide_up(sequences, model_.micro_batch);
    const int64_t size = divide_up(sequences, count);
    const int64_t small = size * count - sequences;
    add_batches(size - 1, small);
    add_batches(size, count - small - 1);
    add_batches(size, 1);

    DryStep step{.experts = run_.model().experts().count()};
    Timeline timeline(model_.store.device());
    size_t begun = 0;
    StepReport report = trainer_.compute_gradients(trainer_.losses(), batches_, [&] {
      add_times(step.passes, on_compute(timeline.take()), begun == 0 ? 1 : repeats_[begun - 1]);
      ++begun;
    });
    trainer_.apply_gradients(step_, report);

    const std::vector<TimedInterval> rest = timeline.take();
    const auto backward = std::ranges::find(rest, "backward", &TimedInterval::name);
    const auto update = std::find_if(backward + 1, rest.end(), [&](const TimedInterval& each) {
      return each.begin_s >= backward->end_s;
    });
    add_times(step.passes, on_compute({rest.begin(), update}));
    step.update = on_compute({update, rest.end()});
    return step;
  }

 private:
  static std::vector<NamedTime> on_compute(const std::vector<TimedInterval>& intervals) {
    return time_by_name(intervals, StreamRole::kCompute);
  }

  // One micro-batch stands for all, or a few if their documents differ.
  void add_batches(int64_t sequences, int64_t count) {
    const int64_t taken = smaller(count, run_.data().isolate_documents() ? 7 : 1);
    for (int64_t index = 0; index < taken; ++index) {
      repeats_.push_back(Range{0, count}.part(index, taken).size());
      const Batch& batch =
          batches_.emplace_back(synthetic_batch(run_, {samples_, samples_ + sequences}, items_));
      samples_ += sequences;
      if (!batch.has_pairs) continue;
      for (const uint64_t key : batch.sequence_hashes()) model_.reference[key] = {};
    }
  }

  const config::Run& run_;
  config::Run teacher_;
  ItemCounts items_;
  int64_t step_ = start_of_dearest_stage(run_);
  int64_t samples_ = 0;
  std::vector<Batch> batches_;
  std::vector<int64_t> repeats_;  // of each
  LocalModel model_;
  Trainer trainer_;
};

}  // namespace

DryStep take_dry_step(const config::Run& run, const config::Hardware& hardware,
                      const Resources& ranks, const Choices& choices, ItemCounts items) {
  const ModelOutline outline(run.model(), run.lora());
  DryDevice device(hardware, training_workload(run, outline, ranks, choices, items).tiling,
                   ranks.workers, attention_library(run, ranks.gpu_capability));
  const World world = World::alone();
  NoLink link(world, device);
  const config::Run own = with_share_of_experts(run, choices.layout.ep_group(0).size());
  return DryJob(own, link, ranks.precision, choices, items).take(choices.samples(run));
}

}  // namespace moiety
