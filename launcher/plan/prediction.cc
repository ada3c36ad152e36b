#include "launcher/plan/prediction.h"

#include <algorithm>
#include <set>

#include "launcher/memory/learning.h"
#include "model/decoder/footprint.h"
#include "model/hf/tensors.h"
#include "model/media/cost.h"

namespace moiety {
namespace {

double real(int64_t value) { return static_cast<double>(value); }

double matrix_flops(const config::Run& run, ItemCounts items) {
  const config::Model& model = run.model();
  const int64_t looked_up =
      model.tie_embeddings() ? 0 : int64_t{model.vocabulary()} * model.width();
  return 6 * real(count_parameters(model).active_in_matrices - looked_up) +
         3 * media_cost(model, items).flops / run.data().sequence_length();
}

// The scores that one token has, over all layers and heads.
double scores_per_token(const config::Run& run) {
  const double length = run.data().sequence_length();
  double keys = 0;
  for (int layer = 0; layer < run.model().layers(); ++layer) {
    const double window = real(window_of(run.model(), layer));
    keys += window == 0 || window > length ? length / 2 : window - window * window / length / 2;
  }
  return keys * run.model().attention().heads();
}

class Predictor {
 public:
  Predictor(const config::Run& run, const config::Hardware& hardware, int ranks, ItemCounts items)
      : run_(run),
        model_(run.model()),
        hardware_(hardware),
        items_(items),
        resources_(resources_of(hardware, run, ranks)),
        result_{plan_memory(run, resources_, Work::training().with(items)), {}, {}},
        layout_(result_.memory_plan.layout),
        options_(result_.memory_plan.options),
        stored_(real(size_of(resources_.precision))),
        layers_(moe_layer_count(model_)),
        peers_(layout_.ep_group(0).size()),
        per_host_(std::ranges::count(resources_.hosts, 0)),
        share_(divide_up(run.train().global_batch(), ranks)),
        tokens_(real(share_ * run.data().sequence_length())),
        passes_(real(divide_up(share_, result_.memory_plan.micro_batch))),
        local_experts_(layers_ * real(expert_size(model_) * divide_up(layout_.experts(), peers_))),
        replicated_(real(count_parameters(model_).total) -
                    layers_ * real(expert_size(model_) * layout_.experts())) {}

  Prediction predict() {
    count_token_traffic();
    const Learning most = std::ranges::min(learning_in_stages(run_), {}, &Learning::frozen);
    const double replicated = replicated_ - most.frozen_replicated;
    const double experts = local_experts_ * most.share_of_experts;
    add_gradient_traffic(replicated, layout_.ranks(), per_host_);
    add_gradient_traffic(experts, layout_.ep_groups(), larger(1, per_host_ / peers_));
    const double passes_s = arithmetic_s() + memory_s();
    const double owned = replicated / layout_.ranks() + experts / layout_.ep_groups();
    result_.compute_s = passes_s + owned * 36 / (hardware_.memory_gb_per_s() * 1e9);
    add_communication(passes_s);
    add_offloading(passes_s);
    return result_;
  }

 private:
  bool recomputes_blocks() const {
    return options_.recompute == ExecutionOptions::Recompute::kBlocks;
  }
  double turns() const { return passes_ * (options_.halves ? 2 : 1); }

  void count_token_traffic() {
    const double k = model_.router().top_k();
    const bool unmixed = run_.loss().diversity() != 0 && k > 1;
    const int64_t hosts = divide_up(peers_, per_host_);
    const double to_ranks = unmixed ? k : groups_reached(model_, peers_);
    const double to_hosts = unmixed ? k : groups_reached(model_, hosts);
    const double bytes = tokens_ * layers_ * (recomputes_blocks() ? 6 : 4) *
                         (stored_ * model_.width() + (unmixed ? 1 : 3 * k));
    // Unmixed rows are not relayed, so only those for this host use its links.
    result_.tokens = {
        bytes * to_ranks * (1 - real(hosts) / real(peers_)) / (unmixed ? real(hosts) : 1),
        bytes * to_hosts * (1 - 1 / real(hosts))};
  }

  void add_gradient_traffic(double elements, int64_t holders, int64_t holders_per_host) {
    const double to_each = (4 + stored_) * elements / real(holders);
    const int64_t near = smaller(holders, holders_per_host);
    result_.gradients.within_host += to_each * real(near - 1);
    result_.gradients.between_hosts += to_each * real(holders - near);
  }

  double arithmetic_s() const {
    const double head = 6.0 * model_.vocabulary() * model_.width();
    // Backward computes the scores again: seven products where the count has six.
    const double attention = 14 * scores_per_token(run_) * model_.attention().head_size();
    double blocks = matrix_flops(run_, items_) - head + attention;
    if (recomputes_blocks()) blocks *= 4.0 / 3;
    if (options_.recompute == ExecutionOptions::Recompute::kExperts) {
      blocks += layers_ * model_.router().top_k() * real(expert_size(model_)) * 4 / 3;
    }
    const bool bf16 = resources_.precision == DType::kBF16;
    return tokens_ * (blocks + head) / (bf16 ? hardware_.bf16_tflops() : hardware_.fp32_tflops()) /
           1e12;
  }

  // Each coefficient counts the reads and writes of such a row in forward and backward.
  double memory_s() const {
    const double k = model_.router().top_k();
    const double width = model_.width();
    const double diversity = run_.loss().diversity() != 0 ? 4 + k / 2 : 0;
    const double per_token =
        model_.layers() * (26 * width + 6 * real(heads_of(model_).width())) +
        layers_ * (k * ((8 + diversity) * width + 8.0 * model_.experts().width()) +
                   8.0 * model_.experts().shared_width() + 40.0 * model_.experts().count()) +
        (model_.layers() - layers_) * 8 * model_.dense().width() + 5.0 * model_.vocabulary() +
        (hardware_.gpu() ? 0 : 8 * scores_per_token(run_));
    const double weights = turns() * (local_experts_ + replicated_) * (2 * stored_ + 8);
    return (tokens_ * per_token * stored_ * (recomputes_blocks() ? 1.35 : 1) + weights) /
           (hardware_.memory_gb_per_s() * 1e9);
  }

  double seconds_for(const Traffic& traffic) const {
    return traffic.within_host / (hardware_.host_link_gb_per_s() * 1e9) +
           traffic.between_hosts / (hardware_.network_gb_per_s() * 1e9);
  }

  // Forward has half of the token traffic but a third of the compute to hide it under. Gradients
  // have only the last pass. Counts are waited for, and some of the rest always is.
  void add_communication(double passes_s) {
    constexpr double kNeverHidden = 0.15;
    const double tokens_s = seconds_for(result_.tokens);
    const double gradients_s = seconds_for(result_.gradients);
    const double waits = layout_.ranks() == 1 ? 0 : 8 + (peers_ > 1 ? turns() * layers_ : 0);
    const double latency_s = waits * hardware_.latency_us() / 1e6;
    result_.communication_s = tokens_s + gradients_s + latency_s;
    result_.exposed_s = result_.communication_s;
    // On a CPU the copying within a host takes the same cores.
    const bool copies = !hardware_.gpu() && per_host_ >= layout_.ranks();
    if (!run_.parallel().overlap() || copies) return;
    const double beyond = std::max(0.0, tokens_s / 2 - passes_s / 3) +
                          std::max(0.0, tokens_s / 2 - passes_s * 2 / 3) +
                          std::max(0.0, gradients_s - std::max(0.0, passes_s - tokens_s) / passes_);
    result_.exposed_s = latency_s + std::max(beyond, kNeverHidden * (tokens_s + gradients_s));
  }

  void add_offloading(double passes_s) {
    const double away = (1 - options_.resident_share) * local_experts_;
    const double in_passes = away * passes_ * (2 * stored_ + 8);
    const double in_update = away / layout_.ep_groups() * 36;
    const double rate = hardware_.offload_gb_per_s() * 1e9;
    result_.offloaded_bytes = in_passes + in_update;
    result_.exposed_s +=
        in_update / rate + std::max(0.0, in_passes / rate - (hardware_.gpu() ? passes_s : 0));
  }

  const config::Run& run_;
  const config::Model& model_;
  const config::Hardware& hardware_;
  ItemCounts items_;
  Resources resources_;
  Prediction result_;
  const ExpertLayout& layout_;
  const ExecutionOptions& options_;
  double stored_, layers_;
  int64_t peers_, per_host_, share_;
  double tokens_, passes_, local_experts_, replicated_;
};

}  // namespace

double flops_per_token(const config::Run& run, ItemCounts items) {
  return matrix_flops(run, items) +
         12 * scores_per_token(run) * run.model().attention().head_size();
}

Prediction predict(const config::Run& run, const config::Hardware& hardware, int ranks,
                   ItemCounts items) {
  return Predictor(run, hardware, ranks, items).predict();
}

std::vector<Prediction> rank_layouts(config::Run run, const config::Hardware& hardware, int ranks,
                                     ItemCounts items) {
  const int largest = std::clamp(run.model().experts().count(), 1, ranks);
  std::set<int> limits{largest, std::min(largest, hardware.ranks_per_host())};
  for (int limit = 1; limit < largest; limit *= 2) limits.insert(limit);
  std::set<int> set_counts;
  std::vector<Prediction> predictions;
  for (const int limit : limits) {
    run.mutable_parallel()->set_expert(limit);
    Prediction prediction = predict(run, hardware, ranks, items);
    if (set_counts.insert(prediction.memory_plan.layout.ep_groups()).second) {
      predictions.push_back(std::move(prediction));
    }
  }
  std::ranges::stable_sort(predictions, std::less<>(), [](const Prediction& each) {
    return std::pair(!each.memory_plan.fits(),
                     each.memory_plan.fits() ? each.step_s() : each.memory_plan.memory.peak());
  });
  return predictions;
}

}  // namespace moiety
