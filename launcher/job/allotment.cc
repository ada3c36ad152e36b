#include "launcher/job/allotment.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "launcher/job/learning.h"
#include "model/footprint.h"
#include "model/hf_tensors.h"

namespace moiety {
namespace {

using Recompute = Tactics::Recompute;

constexpr int kSpareSlots = 2;
constexpr double kFp32Bytes = 4;
// Of what the state leaves. The rest is for ranks that the router loads more than others.
constexpr double kActivationShare = 0.75;

class Allotter {
 public:
  Allotter(const config::Run& run, const Resources& ranks, bool training)
      : run_(run),
        model_(run.model()),
        ranks_(ranks),
        training_(training),
        budget_(static_cast<double>(ranks.budget)),
        length_(run.data().sequence_length()),
        parameters_(static_cast<double>(count_parameters(model_).total)),
        learning_(learning_in_stages(run)),
        result_{layout_with(0), {}, 1, {}} {}

  Allotment allot() {
    const config::Memory& settings = run_.memory();
    if (settings.has_resident_share()) result_.tactics.resident_share = settings.resident_share();
    if (settings.recompute() == config::Memory::EXPERTS) set_recompute(Recompute::kExperts);
    if (settings.recompute() == config::Memory::BLOCKS) set_recompute(Recompute::kBlocks);
    set_micro_batch(run_.train().has_micro_batch() ? run_.train().micro_batch() : 1);

    if (settings.recompute() == config::Memory::AUTO) {
      for (const Recompute more : {Recompute::kExperts, Recompute::kBlocks}) {
        if (!fits()) set_recompute(more);
      }
    }
    if (!settings.has_resident_share() && ranks_.has_host_memory) {
      for (int percent = 95; percent >= 0 && !fits(); percent -= 5) {
        result_.tactics.resident_share = percent / 100.0;
      }
    }
    if (!run_.train().has_micro_batch()) grow_micro_batch();
    add_spare_slots();
    result_.memory = memory();
    limit_load();
    return result_;
  }

 private:
  Layout layout_with(int spare_slots) const {
    return {ranks_.hosts, model_.experts().count(), run_.parallel().expert(), spare_slots};
  }
  // Sets differ by at most one rank, and the last is a large one.
  int64_t most_peers() const { return result_.layout.set(result_.layout.sets() - 1).size(); }

  void set_recompute(Recompute recompute) {
    if (training_) result_.tactics.recompute = recompute;
  }

  void set_micro_batch(int64_t wanted) {
    // Rows are numbered in 32 bits, one for each choice, and a rank may receive all of its set's.
    const int64_t addressable = INT32_MAX / 2 / (length_ * model_.router().top_k() * most_peers());
    const int64_t share = divide_up(run_.train().global_batch(), result_.layout.ranks());
    result_.micro_batch = larger(1, smaller(wanted, smaller(share, addressable)));
    const bool hides = run_.parallel().overlap() && most_peers() > 1;
    Tactics& tactics = result_.tactics;
    tactics.halves = hides && training_ && result_.micro_batch > 1;
    tactics.chunks = tactics.halves || !hides ? 1 : 2;
    if (hides && run_.parallel().has_chunks()) tactics.chunks = run_.parallel().chunks();
  }

  void grow_micro_batch() {
    Range candidates{1, run_.train().global_batch() + 1};
    while (candidates.size() > 1) {
      const int64_t middle = candidates.begin + candidates.size() / 2;
      set_micro_batch(middle);
      (fits() ? candidates.begin : candidates.end) = middle;
    }
    set_micro_batch(candidates.begin);
  }

  // They may take up to a third of the room that is kept for uneven load, which they prevent.
  void add_spare_slots() {
    const config::Parallel& settings = run_.parallel();
    if (!training_ || settings.rebalance_every() == 0) return;
    if (settings.has_spare_slots()) {
      result_.layout = layout_with(settings.spare_slots());
      return;
    }
    const double before = memory().total();
    for (int spare = kSpareSlots; spare >= 0; --spare) {
      result_.layout = layout_with(spare);
      if (memory().total() - before <= (budget_ - before) / 3) return;
    }
  }

  void limit_load() {
    const auto tokens = static_cast<double>(result_.micro_batch * length_);
    const double room = std::max(0.0, budget_ - result_.memory.total());
    // With no room at all, a little unevenness is still better met by the pool's slack.
    const double factor = run_.memory().has_load_limit()
                              ? run_.memory().load_limit()
                              : std::max(1.25, 1 + room / (tokens * activations().at_experts + 1));
    const int64_t at_once = divide_up(result_.micro_batch, result_.tactics.halves ? 2 : 1);
    const double rows = factor * static_cast<double>(at_once * length_ * model_.router().top_k());
    if (rows < INT32_MAX / 2.0) result_.tactics.most_rows = larger(1, std::llround(rows));
  }

  bool fits() const {
    const MemoryUse use = memory();
    return use.activations <= kActivationShare * (budget_ - use.state() - use.buffers);
  }

  ActivationBytes activations() const {
    const bool compares = run_.loss().diversity() != 0 && model_.router().top_k() > 1;
    return activation_bytes(model_,
                            {ranks_.precision, compares, most_peers(), result_.tactics, length_});
  }

  MemoryUse state_with(const Learning& learning) const {
    const Layout& layout = result_.layout;
    const auto stored = static_cast<double>(size_of(ranks_.precision));
    const double gradient = training_ ? kFp32Bytes : 0;
    const double master = ranks_.precision == DType::kF32 ? 0 : gradient;
    const double optimizer = 2 * gradient + master;
    const double layers = moe_layer_count(model_);
    const auto slot = static_cast<double>(expert_size(model_));
    const double replicated = parameters_ - layers * layout.experts() * slot;
    const double in_layer = slot * layout.slots_of(0);
    const double owned = layers * slot / layout.sets() *
                         static_cast<double>(divide_up(layout.experts(), layout.set(0).size()));
    const double share = result_.tactics.resident_share;
    const double staged = share < 1 ? std::min(2.0, layers) * in_layer : 0;
    const double resident = share * layers * in_layer;
    const double learns = replicated - learning.frozen_replicated;
    const double experts = learning.share_of_experts;
    MemoryUse use;
    use.weights = stored * (replicated + resident + staged);
    use.gradients = gradient * (learns + experts * resident + (experts > 0 ? staged : 0));
    use.optimizer = optimizer * (learns / layout.ranks() + experts * share * owned);
    use.on_host = (1 - share) * ((stored + experts * gradient) * layers * in_layer +
                                 experts * optimizer * owned) +
                  master * (learning.frozen_replicated / layout.ranks() + (1 - experts) * owned);
    if (layout.ranks() > 1) {
      const bool reduces_experts = layout.sets() > 1 && experts > 0;
      const double bucket =
          std::max(std::min(replicated / 16, learns), reduces_experts ? in_layer * 2 / 3 : 0);
      use.buffers = gradient * std::min<double>(bucket, 1 << 24);
    }
    return use;
  }

  MemoryUse memory() const {
    MemoryUse use;
    for (const Learning& learning : learning_) {
      use = std::ranges::max(use, state_with(learning), {}, &MemoryUse::total);
    }
    const Tiling& tiling = ranks_.tiling;
    const int64_t tokens = result_.micro_batch * length_;
    const int64_t at_once = tokens / (result_.tactics.halves ? 2 : 1);
    const int64_t stored = size_of(ranks_.precision);
    const int64_t vocabulary = model_.vocabulary();
    const int64_t logits = smaller(at_once * vocabulary, larger(tiling.logits, 512 * vocabulary));
    const int64_t heads = tiling.small_tasks ? ranks_.workers : model_.attention().kv_heads();
    const int64_t scores = heads * smaller(length_, tiling.attention_queries) * length_;
    const int64_t rows = smaller(tiling.expert_rows, at_once * model_.router().top_k());
    const int64_t blocks = ranks_.workers * rows * (model_.width() + model_.experts().width());

    // The head's logits are gone before backward comes to a layer.
    const ActivationBytes each = activations();
    const auto all = [&](double bytes) { return bytes * static_cast<double>(tokens); };
    const double in_layer =
        all(each.passing) + static_cast<double>(larger(12 * scores, stored * blocks));
    use.activations = (training_ ? all(each.kept) : all(each.passing)) +
                      std::max(in_layer, static_cast<double>(stored * logits));
    return use;
  }

  const config::Run& run_;
  const config::Model& model_;
  const Resources& ranks_;
  bool training_;
  double budget_;
  int64_t length_;
  double parameters_;
  std::vector<Learning> learning_;
  Allotment result_;
};

}  // namespace

Allotment allot(const config::Run& run, const Resources& ranks, bool training) {
  return Allotter(run, ranks, training).allot();
}

std::vector<int> hosts_in_blocks(int ranks, int ranks_per_host) {
  std::vector<int> hosts(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts[rank] = rank / ranks_per_host;
  return hosts;
}

std::string in_gib(double bytes) {
  return absl::StrFormat("%.*f GiB", bytes < (1 << 30) ? 3 : 1, bytes / (1 << 30));
}

}  // namespace moiety
