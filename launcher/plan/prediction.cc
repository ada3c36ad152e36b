#include "launcher/plan/prediction.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "launcher/config/preferences.h"
#include "launcher/memory/axes.h"
#include "launcher/memory/pass_memory.h"
#include "launcher/memory/teacher_memory.h"
#include "launcher/memory/trainable.h"
#include "launcher/plan/dry_step.h"
#include "launcher/plan/synthetic_data.h"
#include "model/config/attention.h"
#include "parallel/context/context_group.h"
#include "parallel/pipeline/order.h"
#include "parallel/sharding/buckets.h"

namespace moiety {
namespace {

// Bytes of an update: the gradient read and cleared, the weight and two moments read and written,
// and the value's copy.
constexpr double kUpdateBytes = 36;

// What a call of NCCL takes the host.
constexpr double kMessageSeconds = 1e-6;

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
  Predictor(const config::Run& run, const config::Hardware& hardware, const Resources& ranks,
            const MemoryPlan& memory_plan, ItemCounts items)
      : run_(run),
        model_(run.model()),
        hardware_(hardware),
        items_(items),
        resources_(ranks),
        result_{memory_plan, {}, {}},
        layout_(result_.layout),
        options_(result_.options),
        stored_(real(size_of(resources_.precision))),
        layers_(real(moe_layer_count(model_)) / axes_.pipeline),
        peers_(layout_.ep_group(0).size()),
        per_host_(std::ranges::count(resources_.hosts, 0)),
        share_(divide_up(run.train().global_batch(), layout_.replicas())),
        tokens_(real(share_ * items.sides * run.data().sequence_length()) / axes_.context),
        passes_(real(divide_up(share_, result_.micro_batch))),
        local_experts_(real(outline_.expert_size() * divide_up(layout_.experts(), peers_)) /
                       axes_.pipeline),
        replicated_(real(outline_.replicated_size()) / axes_.pipeline) {
    find_owned();
  }

  Prediction predict(bool by_kernel) {
    // Dispatch and combine in each pass, and once more if recomputed.
    result_.tokens = token_traffic(run_, peers_, recomputes_blocks() ? 6 : 4);
    add_context_traffic();
    add_weight_traffic();
    const auto [busiest, span] = stage_shares();
    part_ = busiest / axes_.context;
    double passes_s = part_ * coarse_passes_s();
    result_.compute_s =
        passes_s + whole_matrix_flops_ / flops_per_s() +
        (replicated_owned_ + experts_owned_) * kUpdateBytes / (hardware_.memory_gb_per_s() * 1e9);
    if (by_kernel && result_.fits()) {
      const double of_kernels_s = add_kernels();
      if (hardware_.gpu()) {
        passes_s = of_kernels_s;
        result_.compute_s = seconds_in(result_.kernels);
      }
    }
    add_communication(passes_s);
    result_.bubble_s = (span / busiest - 1) * (passes_s + result_.exposed_s);
    if (has_teacher(run_)) add_teacher_traffic();
    add_offloading(passes_s);
    return result_;
  }

 private:
  bool recomputes_blocks() const {
    return options_.recompute == ExecutionOptions::Recompute::kBlocks;
  }
  double turns() const { return passes_ * (options_.halves ? 2 : 1); }

  PipelineShape pipeline() const {
    return {axes_.pipeline, axes_.chunks(), std::llround(passes_), options_.splitting,
            options_.pairs};
  }
  // Of the first stage's forward passes, of which the fewest have a partner.
  double paired_share() const {
    return options_.pairs ? 1 - std::min(1.0, real(pipeline().ahead(0) * axes_.pipeline) /
                                                  (passes_ * axes_.chunks()))
                          : 0;
  }

  double flops_per_s() const {
    return 1e12 * (resources_.precision == DType::kBF16 ? hardware_.bf16_tflops()
                                                        : hardware_.fp32_tflops());
  }

  // The busiest stage's share of all passes' time, and the same for the whole pipeline's span.
  std::pair<double, double> stage_shares() const {
    if (axes_.pipeline == 1) return {1, 1};
    const std::vector<double> costs = chunk_flops(run_, axes_, items_);
    std::vector<double> busy;
    double span = 0;
    const PipelineShape shape = pipeline().shortened();
    for (const auto& actions : timetable_of(shape, costs, recomputes_blocks())) {
      double& own = busy.emplace_back();
      for (const PipelineAction& action : actions) own += action.end - action.begin;
      span = std::max(span, actions.back().end);
    }
    const double all = std::reduce(busy.begin(), busy.end());
    const double busiest = std::ranges::max(busy);
    return {busiest / all,
            (busiest + (span - busiest) * real(shape.micro_batches) / passes_) / all};
  }

  // What the fullest rank updates. Whole matrices do not divide evenly.
  void find_owned() {
    replicated_owned_ = learning_.replicated.learning / layout_.ranks();
    experts_owned_ = local_experts_ * learning_.share_of_experts() / layout_.ep_groups_in_stage();
    if (learning_.replicated.whole + learning_.experts.whole == 0) return;
    const WholeMatrices whole(outline_.parameters, *optimizer_, layout_.ranks());
    const int64_t held = divide_up(layout_.experts(), peers_);
    const double experts =
        real(most_owned_experts(layout_, held, std::llround(std::ceil(layers_)))) /
        std::max(1, moe_layer_count(model_)) * learning_.share_of_experts();
    if (learning_.replicated.whole > 0) replicated_owned_ += whole.beyond_share;
    if (learning_.experts.whole > 0) experts_owned_ = experts * real(outline_.expert_size());
    whole_matrix_flops_ = whole.flops(experts);
  }

  // Returns the passes' seconds.
  double add_kernels() {
    DryStep step = take_dry_step(run_, hardware_, resources_, result_, items_);
    if (layout_.ranks() > 1) {
      for (NamedTime& line : step.passes) scale(line, part_, 1.0 / axes_.pipeline);
      keep_owned_share(step);
      add_times(step.passes, around_exchanges());
    }
    result_.kernels = step.passes;
    add_times(result_.kernels, step.update);
    return seconds_in(step.passes);
  }

  // The dry step's rank has updated all that it held.
  void keep_owned_share(DryStep& step) const {
    const double experts = real(step.experts) * learning_.share_of_experts();
    double of_whole = 0;
    const double owned = replicated_owned_ + experts_owned_;
    const double held = learning_.replicated.learning + experts * real(outline_.expert_size());
    if (whole_matrix_flops_ > 0)
      of_whole =
          whole_matrix_flops_ / WholeMatrices(outline_.parameters, *optimizer_, 1).flops(experts);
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
      return NamedTime{name, work.launches, moiety::seconds_for({work}, hardware_), work};
    };
    // Each rank packs and clears its own, and an owner reads every rank's part.
    const double summed =
        replicated_owned_ * layout_.stage_size() +
        (layout_.ep_groups_in_stage() > 1 ? experts_owned_ * layout_.ep_groups_in_stage() : 0);
    std::vector lines{
        line("summing the ranks' gradients", 2.0 * model_.layers(), 4 * kWord * summed)};
    if (peers_ == 1) return lines;
    // At each end of an exchange, a row is copied to its buffer or added from it.
    constexpr double kLaunches = 3;
    const double rows =
        tokens_ * groups_reached(layout_.experts(), model_.router().top_k(), peers_);
    const double exchanges = layers_ * (recomputes_blocks() ? 6 : 4);
    lines.push_back(line("dispatch and combine", exchanges * turns() * kLaunches,
                         exchanges * 2 * rows * stored_ * real(routed_width(model_))));
    return lines;
  }

  // Of LoRA's base on one rank.
  double base_bytes(bool of_experts) const {
    double bytes = 0;
    for (const Parameter& parameter : outline_.parameters.all()) {
      if (parameter.in_base && parameter.of_experts() == of_experts)
        bytes += value_bytes(parameter, resources_.precision, resources_.tiling);
    }
    return bytes * real(of_experts ? divide_up(layout_.experts(), peers_) : 1);
  }

  // In a group of so many ranks, with so many all-to-alls in each MoE layer.
  Traffic token_traffic(const config::Run& run, int64_t peers, int exchanges) const {
    const config::Model& model = run.model();
    const int experts = model.experts().count();
    const double k = model.router().top_k();
    const bool unmixed = run.loss().diversity() != 0 && k > 1;
    const int64_t hosts = divide_up(peers, per_host_);
    const double to_ranks = unmixed ? k : groups_reached(experts, model.router().top_k(), peers);
    const double to_hosts = unmixed ? k : groups_reached(experts, model.router().top_k(), hosts);
    // A row's gates, their gradient and its addresses take about 3k bytes in each exchange.
    const double bytes = tokens_ * moe_layer_count(model) / axes_.pipeline * exchanges *
                         (stored_ * real(routed_width(model)) + (unmixed ? 1 : 3 * k));
    // Unmixed rows are not relayed, so only those for this host use its links.
    return {bytes * to_ranks * (1 - real(hosts) / real(peers)) / (unmixed ? real(hosts) : 1),
            bytes * to_hosts * (1 - 1 / real(hosts))};
  }

  // A teacher goes forward on a whole micro-batch, so nothing hides its exchanges or their counts.
  void add_teacher_traffic() {
    const TeacherMemory teacher(run_, resources_, axes_);
    const int64_t peers = teacher.choices_beside(result_).layout.ep_group(0).size();
    if (peers == 1) return;
    const Traffic traffic = token_traffic(teacher.run(), peers, 2);
    result_.tokens += traffic;
    const double waits = passes_ * moe_layer_count(teacher.run().model());
    const double seconds = seconds_for(traffic) + waits * hardware_.latency_us() / 1e6;
    result_.communication_s += seconds;
    result_.exposed_s += seconds;
  }

  // The all-to-alls around attention, and a pipeline's boundaries.
  void add_context_traffic() {
    const double passes = recomputes_blocks() ? 3 : 2;
    const double layers = real(model_.layers()) / axes_.pipeline;
    const Heads own = HeadShare(heads_of(model_), axes_.context - 1, axes_.context).heads;
    Traffic traffic;
    (axes_.context > per_host_ ? traffic.between_hosts : traffic.within_host) =
        tokens_ * layers * passes * stored_ *
        real((own.width() + own.output_width()) * (axes_.context - 1));
    if (axes_.context > 1)
      result_.messages += turns() * layers * passes * (4.0 * (axes_.context - 1) + 1);
    context_s_ = seconds_for(traffic);
    if (axes_.pipeline > 1) {
      const double hops = 2.0 * axes_.chunks() / axes_.pipeline;
      (layout_.ranks() > per_host_ ? traffic.between_hosts : traffic.within_host) +=
          tokens_ * hops * stored_ * model_.width();
      result_.messages += 2 * turns() * hops;
    }
    unhidden_ = traffic;
  }

  // A reduce-scatter of fp32 gradients and an all-gather of values, in two levels. Sharded weights
  // are gathered twice and reduced once in each pass.
  void add_collectives(double elements, int64_t ranks, int64_t ranks_per_host, bool sharded) {
    if (ranks == 1) return;
    const double bytes = elements * (sharded ? passes_ * (4 + 2 * stored_) : 4 + stored_);
    const double near = real(smaller(ranks, ranks_per_host));
    const Traffic traffic{bytes * (1 - 1 / near), bytes / near * (1 - near / real(ranks))};
    result_.gradients += traffic;
    if (sharded) in_every_pass_ += traffic;
    const double buckets =
        std::ceil(elements / real(bucket_capacity(outline_.parameters, axes_.pipeline)));
    result_.messages +=
        buckets * (sharded ? 3 * passes_ : 2) * (near > 1 && near < real(ranks) ? 2 : 1);
  }

  void add_weight_traffic() {
    const ModelOutline stages(model_, run_.lora(), {.shards_weights = axes_.shards_weights}, 0);
    const double sharded = most_trainable(run_, stages).replicated.sharded /
                           std::max(1.0, learning_.replicated.learning);
    const double replicated = replicated_owned_ * layout_.stage_size();
    const int64_t groups = layout_.ep_groups_in_stage();
    add_collectives(replicated * sharded, layout_.stage_size(), per_host_, true);
    add_collectives(replicated * (1 - sharded), layout_.stage_size(), per_host_, false);
    add_collectives(experts_owned_ * real(groups), groups, larger(1, per_host_ / peers_),
                    axes_.shards_weights && options_.resident_share == 1);
  }

  // For CPUs, whose caches the kernels' bytes leave out, and for what does not fit: the modules'
  // arithmetic and their reads and writes, one after the other.
  double coarse_passes_s() const {
    Workload work = training_workload(run_, outline_, resources_, result_, items_);
    work.sequences = share_;
    work.context = 1;
    const Cost cost =
        outline_.decoder.cost(work).then(lora_cost(outline_.parameters, model_, work, 0));
    Cost teacher;
    if (has_teacher(run_)) teacher = ModelOutline(teacher_run(run_).model()).decoder.cost(work);
    // Forward has about 35% of the traffic. Each half reads the weights in both passes, and adds to
    // their fp32 gradients.
    const double bytes = cost.traffic * stored_ * (recomputes_blocks() ? 1.35 : 1) +
                         teacher.traffic * stored_ * 0.35 +
                         turns() * axes_.context *
                             (axes_.pipeline * (local_experts_ + replicated_) * (2 * stored_ + 8) +
                              2 * (base_bytes(false) + base_bytes(true)));
    return (3 * cost.flops + cost.repeated_flops + teacher.flops) / flops_per_s() +
           bytes / (hardware_.memory_gb_per_s() * 1e9);
  }

  double seconds_for(const Traffic& traffic) const {
    return traffic.within_host / (hardware_.host_link_gb_per_s() * 1e9) +
           traffic.between_hosts / (hardware_.network_gb_per_s() * 1e9);
  }

  // Without a partner, forward has half of the token traffic but a third of the compute to hide it
  // under, and without halves it waits for the first and last chunk. Gradients have only the last
  // pass. Counts are waited for, and some of the rest always is.
  void add_communication(double passes_s) {
    constexpr double kNeverHidden = 0.15;
    const double dispatch_s = seconds_for(result_.tokens);
    const double tokens_s = dispatch_s + seconds_for(in_every_pass_);
    const double gradients_s = seconds_for(result_.gradients) - seconds_for(in_every_pass_);
    result_.tokens += unhidden_;
    // The counts, three tensors out, one back, and their gradients. A relay has two hops.
    const int64_t hosts = divide_up(peers_, per_host_);
    const double partners = real(hosts > 1 ? hosts + per_host_ - 2 : peers_ - 1);
    if (peers_ > 1)
      result_.messages +=
          turns() * layers_ * (1 + 2 * partners * options_.chunks * (recomputes_blocks() ? 11 : 7));
    // About eight small collectives in a step, and the counts of each layer in each turn.
    const double small = run_.optimizer().qk_clip() > 0 ? 9 : 8;
    const double waits = layout_.ranks() == 1 ? 0 : small + (peers_ > 1 ? turns() * layers_ : 0);
    const double latency_s = waits * hardware_.latency_us() / 1e6 + seconds_for(unhidden_) +
                             (hardware_.gpu() ? result_.messages * kMessageSeconds : 0);
    result_.communication_s = tokens_s + gradients_s + latency_s;
    result_.exposed_s = result_.communication_s;
    // On a CPU the copying within a host takes the same cores.
    const bool copies = !hardware_.gpu() && per_host_ >= layout_.ranks();
    if (!run_.parallel().overlap() || copies) return;
    const double of_chunks =
        options_.halves ? 0 : dispatch_s * (recomputes_blocks() ? 2.0 / 3 : 0.5) / options_.chunks;
    const double unpaired = std::max({kNeverHidden * tokens_s, of_chunks,
                                      std::max(0.0, tokens_s / 2 - passes_s / 3) +
                                          std::max(0.0, tokens_s / 2 - passes_s * 2 / 3)});
    const double paired =
        std::max(kNeverHidden * (tokens_s + context_s_), tokens_s + context_s_ - passes_s);
    result_.exposed_s = latency_s + std::lerp(unpaired, paired - context_s_, paired_share()) +
                        std::max(kNeverHidden * gradients_s,
                                 gradients_s - std::max(0.0, passes_s - tokens_s) / passes_);
  }

  void add_offloading(double passes_s) {
    const double away = (1 - options_.resident_share) * local_experts_;
    const double in_passes =
        passes_ * (away * (2 * stored_ + 8) + 2 * (1 - options_.resident_share) * base_bytes(true));
    const double in_update = away / layout_.ep_groups_in_stage() * kUpdateBytes;
    const double rate = hardware_.offload_gb_per_s() * 1e9;
    result_.offloaded_bytes = in_passes + in_update;
    result_.exposed_s +=
        in_update / rate + std::max(0.0, in_passes / rate - (hardware_.gpu() ? passes_s : 0));
  }

  const config::Run& run_;
  const config::Model& model_;
  ModelOutline outline_{model_, run_.lora()};
  const config::Hardware& hardware_;
  ItemCounts items_;
  const Resources& resources_;
  Prediction result_;
  const ExpertLayout& layout_;
  const Axes& axes_ = layout_.axes();
  const ExecutionOptions& options_;
  double stored_, layers_;
  int64_t peers_, per_host_, share_;
  double tokens_, passes_, local_experts_, replicated_;
  TrainableCounts learning_ = most_trainable(run_, outline_);
  std::unique_ptr<Optimizer> optimizer_ = make_optimizer(run_.optimizer());
  double part_ = 1;        // of a replica's passes, that the rank takes
  Traffic in_every_pass_;  // of result_.gradients
  Traffic unhidden_;       // but for context_s_ of it, in pairs
  double context_s_ = 0;
  double replicated_owned_ = 0, experts_owned_ = 0, whole_matrix_flops_ = 0;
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
  return Predictor(run, hardware, ranks, memory_plan, items).predict(true);
}

Prediction predict_roughly(const config::Run& run, const config::Hardware& hardware,
                           const Resources& ranks, const MemoryPlan& memory_plan,
                           ItemCounts items) {
  return Predictor(run, hardware, ranks, memory_plan, items).predict(false);
}

}  // namespace moiety
