#include "launcher/plan/traffic.h"

#include <algorithm>
#include <cmath>

#include "launcher/config/preferences.h"
#include "launcher/memory/teacher_memory.h"
#include "model/config/attention.h"
#include "parallel/context/context_group.h"

namespace moiety {
namespace {

// What a call of NCCL takes the host.
constexpr double kMessageSeconds = 1e-6;

class TransferModel {
 public:
  TransferModel(const RankShare& share, const config::Hardware& hardware)
      : share_(share), hardware_(hardware) {}

  Transfers predict(double passes_s) {
    result_.tokens = token_traffic(run_, share_.peers, share_.exchanges());
    add_context_traffic();
    add_weight_traffic();
    add_communication(passes_s);
    result_.exposed_in_stage_s = result_.exposed_s;
    if (has_teacher(run_)) add_teacher_traffic();
    add_offloading(passes_s);
    return result_;
  }

 private:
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
    const double bytes = share_.tokens * moe_layer_count(model) / axes_.pipeline * exchanges *
                         (share_.stored * real(routed_width(model)) + (unmixed ? 1 : 3 * k));
    // Unmixed rows are not relayed, so only those for this host use its links.
    return {bytes * to_ranks * (1 - real(hosts) / real(peers)) / (unmixed ? real(hosts) : 1),
            bytes * to_hosts * (1 - 1 / real(hosts))};
  }

  // A teacher goes forward on a whole micro-batch, so nothing hides its exchanges or their counts.
  void add_teacher_traffic() {
    const TeacherMemory teacher(run_, share_.ranks, axes_);
    const int64_t peers = teacher.choices_beside(share_.choices).layout.ep_group(0).size();
    if (peers == 1) return;
    const Traffic traffic = token_traffic(teacher.run(), peers, 2);
    result_.tokens += traffic;
    const double waits = share_.passes * moe_layer_count(teacher.run().model());
    const double seconds = seconds_for(traffic) + waits * hardware_.latency_us() / 1e6;
    result_.communication_s += seconds;
    result_.exposed_s += seconds;
  }

  // The all-to-alls around attention, and a pipeline's boundaries.
  void add_context_traffic() {
    const double passes = share_.recomputes_blocks() ? 3 : 2;
    const double layers = real(model_.layers()) / axes_.pipeline;
    const Heads own = HeadShare(heads_of(model_), axes_.context - 1, axes_.context).heads;
    Traffic traffic;
    (axes_.context > per_host_ ? traffic.between_hosts : traffic.within_host) =
        share_.tokens * layers * passes * share_.stored *
        real((own.width() + own.output_width()) * (axes_.context - 1));
    if (axes_.context > 1)
      result_.messages += share_.turns() * layers * passes * (4.0 * (axes_.context - 1) + 1);
    context_s_ = seconds_for(traffic);
    if (axes_.pipeline > 1) {
      const double hops = 2.0 * axes_.chunks() / axes_.pipeline;
      (layout_.ranks() > per_host_ ? traffic.between_hosts : traffic.within_host) +=
          share_.tokens * hops * share_.stored * model_.width();
      result_.messages += 2 * share_.turns() * hops;
    }
    unhidden_ = traffic;
  }

  // A reduce-scatter of fp32 gradients and an all-gather of values, in two levels. Sharded weights
  // are gathered twice and reduced once in each pass.
  void add_collectives(double elements, int64_t ranks, int64_t ranks_per_host, bool sharded) {
    if (ranks == 1) return;
    const double bytes =
        elements * (sharded ? share_.passes * (4 + 2 * share_.stored) : 4 + share_.stored);
    const double near = real(smaller(ranks, ranks_per_host));
    const Traffic traffic{bytes * (1 - 1 / near), bytes / near * (1 - near / real(ranks))};
    result_.gradients += traffic;
    if (sharded) in_every_pass_ += traffic;
    const double buckets =
        std::ceil(elements / real(bucket_capacity(share_.outline.parameters, axes_.pipeline)));
    result_.messages +=
        buckets * (sharded ? 3 * share_.passes : 2) * (near > 1 && near < real(ranks) ? 2 : 1);
  }

  void add_weight_traffic() {
    const ModelOutline stages(model_, run_.lora(), {.shards_weights = axes_.shards_weights}, 0);
    const double sharded = most_trainable(run_, stages).replicated.sharded /
                           std::max(1.0, share_.learning.replicated.learning);
    const double replicated = share_.replicated_owned * layout_.stage_size();
    const int64_t groups = layout_.ep_groups_in_stage();
    add_collectives(replicated * sharded, layout_.stage_size(), per_host_, true);
    add_collectives(replicated * (1 - sharded), layout_.stage_size(), per_host_, false);
    add_collectives(share_.experts_owned * real(groups), groups,
                    larger(1, per_host_ / share_.peers),
                    axes_.shards_weights && options_.resident_share == 1);
  }

  // Of the first stage's forward passes, of which the fewest have a partner.
  double paired_share() const {
    return options_.pairs
               ? 1 - std::min(1.0, real(share_.choices.pipeline(run_).ahead(0) * axes_.pipeline) /
                                       (share_.passes * axes_.chunks()))
               : 0;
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
    const int64_t hosts = divide_up(share_.peers, per_host_);
    const double partners = real(hosts > 1 ? hosts + per_host_ - 2 : share_.peers - 1);
    if (share_.peers > 1)
      result_.messages +=
          share_.turns() * share_.layers *
          (1 + 2 * partners * options_.chunks * (share_.recomputes_blocks() ? 11 : 7));
    // About eight small collectives in a step, and the counts of each layer in each turn.
    const double small = run_.optimizer().qk_clip() > 0 ? 9 : 8;
    const double waits =
        layout_.ranks() == 1 ? 0 : small + (share_.peers > 1 ? share_.turns() * share_.layers : 0);
    const double latency_s = waits * hardware_.latency_us() / 1e6 + seconds_for(unhidden_) +
                             (hardware_.gpu() ? result_.messages * kMessageSeconds : 0);
    result_.communication_s = tokens_s + gradients_s + latency_s;
    result_.exposed_s = result_.communication_s;
    // On a CPU the copying within a host takes the same cores.
    const bool copies = !hardware_.gpu() && per_host_ >= layout_.ranks();
    if (!run_.parallel().overlap() || copies) return;
    const double of_chunks =
        options_.halves
            ? 0
            : dispatch_s * (share_.recomputes_blocks() ? 2.0 / 3 : 0.5) / options_.chunks;
    const double unpaired = std::max({kNeverHidden * tokens_s, of_chunks,
                                      std::max(0.0, tokens_s / 2 - passes_s / 3) +
                                          std::max(0.0, tokens_s / 2 - passes_s * 2 / 3)});
    const double paired =
        std::max(kNeverHidden * (tokens_s + context_s_), tokens_s + context_s_ - passes_s);
    result_.exposed_s = latency_s + std::lerp(unpaired, paired - context_s_, paired_share()) +
                        std::max(kNeverHidden * gradients_s,
                                 gradients_s - std::max(0.0, passes_s - tokens_s) / share_.passes);
  }

  void add_offloading(double passes_s) {
    const double away = (1 - options_.resident_share) * share_.local_experts;
    const double in_passes =
        share_.passes * (away * (2 * share_.stored + 8) +
                         2 * (1 - options_.resident_share) * share_.base_bytes(true));
    const double in_update = away / layout_.ep_groups_in_stage() * kUpdateBytes;
    const double rate = hardware_.offload_gb_per_s() * 1e9;
    result_.offloaded_bytes = in_passes + in_update;
    result_.exposed_s +=
        in_update / rate + std::max(0.0, in_passes / rate - (hardware_.gpu() ? passes_s : 0));
  }

  const RankShare& share_;
  const config::Hardware& hardware_;
  const config::Run& run_ = share_.run;
  const config::Model& model_ = run_.model();
  const ExpertLayout& layout_ = share_.choices.layout;
  const Axes& axes_ = layout_.axes();
  const ExecutionOptions& options_ = share_.choices.options;
  int64_t per_host_ = std::ranges::count(share_.ranks.hosts, 0);
  Transfers result_;
  Traffic in_every_pass_;  // of result_.gradients
  Traffic unhidden_;       // but for context_s_ of it, in pairs
  double context_s_ = 0;
};

}  // namespace

Transfers predict_transfers(const RankShare& share, const config::Hardware& hardware,
                            double passes_s) {
  return TransferModel(share, hardware).predict(passes_s);
}

}  // namespace moiety
