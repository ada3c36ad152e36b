#include "launcher/plan/prediction.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "launcher/config/preferences.h"
#include "launcher/memory/axes.h"
#include "launcher/memory/pass_memory.h"
#include "launcher/memory/teacher_memory.h"
#include "launcher/plan/dry_step.h"
#include "launcher/plan/synthetic_data.h"

namespace moiety {
namespace {

double seconds_in(const std::vector<NamedTime>& lines) {
  double seconds = 0;
  for (const NamedTime& line : lines) seconds += line.seconds;
  return seconds;
}

void scale(NamedTime& line, double of_work, double of_launches) {
  line.seconds *= of_work;
  line.work = {std::llround(std::ceil(real(line.work.launches) * of_launches)),
               line.work.flops * of_work, line.work.bytes * of_work};
}

class Predictor {
 public:
  Predictor(const RankShare& share, const config::Hardware& hardware)
      : share_(share), hardware_(hardware) {}

  Prediction predict(const MemoryPlan& memory_plan, bool by_kernel) {
    const auto [busiest, span] = stage_shares();
    part_ = busiest / axes_.context;
    double passes_s = part_ * coarse_passes_s();
    double compute_s = passes_s + share_.whole_matrix_flops / flops_per_s() +
                       (share_.replicated_owned + share_.experts_owned) * kUpdateBytes /
                           (hardware_.memory_gb_per_s() * 1e9);
    std::vector<NamedTime> kernels;
    if (by_kernel) {
      const double of_kernels_s = find_kernels(kernels);
      if (hardware_.gpu()) {
        passes_s = of_kernels_s;
        compute_s = seconds_in(kernels);
      }
    }
    const Transfers transfers = predict_transfers(share_, hardware_, passes_s);
    const double bubble_s = (span / busiest - 1) * (passes_s + transfers.exposed_in_stage_s);
    return {memory_plan, transfers, compute_s, bubble_s, std::move(kernels)};
  }

 private:
  double flops_per_s() const {
    return 1e12 * (share_.ranks.precision == DType::kBF16 ? hardware_.bf16_tflops()
                                                          : hardware_.fp32_tflops());
  }

  // The busiest stage's share of all passes' time, and the same for the whole pipeline's span.
  std::pair<double, double> stage_shares() const {
    if (axes_.pipeline == 1) return {1, 1};
    const std::vector<double> costs = chunk_flops(run_, axes_, share_.items);
    std::vector<double> busy;
    double span = 0;
    const PipelineShape shape = share_.choices.pipeline(run_).shortened();
    for (const auto& actions : timetable_of(shape, costs, share_.recomputes_blocks())) {
      double& own = busy.emplace_back();
      for (const PipelineAction& action : actions) own += action.end - action.begin;
      span = std::max(span, actions.back().end);
    }
    const double all = std::reduce(busy.begin(), busy.end());
    const double busiest = std::ranges::max(busy);
    return {busiest / all,
            (busiest + (span - busiest) * real(shape.micro_batches) / share_.passes) / all};
  }

  // Returns the passes' seconds.
  double find_kernels(std::vector<NamedTime>& kernels) const {
    DryStep step = take_dry_step(run_, hardware_, share_.ranks, share_.choices, share_.items);
    if (layout_.ranks() > 1) {
      for (NamedTime& line : step.passes) scale(line, part_, 1.0 / axes_.pipeline);
      keep_owned_share(step);
      add_times(step.passes, around_exchanges());
    }
    kernels = step.passes;
    add_times(kernels, step.update);
    return seconds_in(step.passes);
  }

  // The dry step's rank has updated all that it held.
  void keep_owned_share(DryStep& step) const {
    const double experts = real(step.experts) * share_.learning.share_of_experts();
    double of_whole = 0;
    const double owned = share_.replicated_owned + share_.experts_owned;
    const double held =
        share_.learning.replicated.learning + experts * real(share_.outline.expert_size());
    if (share_.whole_matrix_flops > 0)
      of_whole = share_.whole_matrix_flops /
                 WholeMatrices(share_.outline.parameters, *share_.optimizer, 1).flops(experts);
    for (NamedTime& line : step.update) {
      const double share =
          absl::StrContains(line.name, "Muon") ? of_whole : owned / std::max(1.0, held);
      scale(line, share, share);
    }
  }

  // The kernels that a lone rank does without.
  std::vector<NamedTime> around_exchanges() const {
    const auto line = [&](const char* name, double launches, double bytes) {
      const KernelWork work{std::llround(launches), 0, bytes};
      return NamedTime{name, work.launches, seconds_for({work}, hardware_), work};
    };
    // Each rank packs and clears its own, and an owner reads every rank's part.
    const double summed =
        share_.replicated_owned * layout_.stage_size() +
        (layout_.ep_groups_in_stage() > 1 ? share_.experts_owned * layout_.ep_groups_in_stage()
                                          : 0);
    std::vector lines{
        line("summing the ranks' gradients", 2.0 * model_.layers(), 4 * kWord * summed)};
    if (share_.peers == 1) return lines;
    // At each end of an exchange, a row is copied to its buffer or added from it.
    constexpr double kLaunches = 3;
    const double rows =
        share_.tokens * groups_reached(layout_.experts(), model_.router().top_k(), share_.peers);
    const double exchanges = share_.layers * share_.exchanges();
    lines.push_back(line("dispatch and combine", exchanges * share_.turns() * kLaunches,
                         exchanges * 2 * rows * share_.stored * real(routed_width(model_))));
    return lines;
  }

  // For CPUs, whose caches the kernels' bytes leave out, and for what does not fit: the modules'
  // arithmetic and their reads and writes, one after the other.
  double coarse_passes_s() const {
    Workload work =
        training_workload(run_, share_.outline, share_.ranks, share_.choices, share_.items);
    work.sequences = share_.choices.samples(run_);
    work.context = 1;
    const Cost cost = share_.outline.decoder.cost(work).then(
        lora_cost(share_.outline.parameters, model_, work, 0));
    Cost teacher;
    if (has_teacher(run_)) teacher = ModelOutline(teacher_run(run_).model()).decoder.cost(work);
    // Forward has about 35% of the traffic. Each half reads the weights in both passes, and adds to
    // their fp32 gradients.
    const double bytes =
        cost.traffic * share_.stored * (share_.recomputes_blocks() ? 1.35 : 1) +
        teacher.traffic * share_.stored * 0.35 +
        share_.turns() * axes_.context *
            (axes_.pipeline * (share_.local_experts + share_.replicated) * (2 * share_.stored + 8) +
             2 * (share_.base_bytes(false) + share_.base_bytes(true)));
    return (3 * cost.flops + cost.repeated_flops + teacher.flops) / flops_per_s() +
           bytes / (hardware_.memory_gb_per_s() * 1e9);
  }

  const RankShare& share_;
  const config::Hardware& hardware_;
  const config::Run& run_ = share_.run;
  const config::Model& model_ = run_.model();
  const ExpertLayout& layout_ = share_.choices.layout;
  const Axes& axes_ = layout_.axes();
  double part_ = 1;  // of a replica's passes, that the rank takes
};

}  // namespace

double flops_per_token(const config::Run& run, ItemCounts items) {
  const Workload work{.length = synthetic_document_length(run), .items = items};
  return 3 * ModelOutline(run.model()).decoder.cost(work).flops / work.tokens();
}

Prediction predict(const config::Run& run, const config::Hardware& hardware, int ranks,
                   ItemCounts items) {
  const Resources resources = resources_of(hardware, run, ranks);
  return predict(run, hardware, resources,
                 plan_memory(run, resources, Purpose::training().with(items)), items);
}

Prediction predict(const config::Run& run, const config::Hardware& hardware, const Resources& ranks,
                   const MemoryPlan& memory_plan, ItemCounts items) {
  return Predictor({run, ranks, memory_plan, items}, hardware)
      .predict(memory_plan, memory_plan.fits());
}

Prediction predict_roughly(const config::Run& run, const config::Hardware& hardware,
                           const Resources& ranks, const MemoryPlan& memory_plan,
                           ItemCounts items) {
  return Predictor({run, ranks, memory_plan, items}, hardware).predict(memory_plan, false);
}

}  // namespace moiety
