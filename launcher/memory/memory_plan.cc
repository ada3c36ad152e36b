#include "launcher/memory/memory_plan.h"

#include <cmath>
#include <deque>

#include "absl/strings/str_format.h"
#include "launcher/config/preferences.h"
#include "launcher/memory/axes.h"
#include "launcher/memory/nccl_buffers.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/optim/offloaded_update.h"

namespace moiety {
namespace {

using Recompute = ExecutionOptions::Recompute;

constexpr int kSpareSlots = 2;
// Room up to here is worth a smaller micro-batch.
constexpr double kAmpleLoad = 2;
// With more, reading and writing the head's gradient is a negligible part of a chunk.
constexpr int64_t kMostLogitRows = 16384;
// For each stage of a pipeline.
constexpr int64_t kAmpleMicroBatches = 16;
// Of offloaded updates: nothing hides the first one's way to the device, or the last one's back.
constexpr double kFewestBatches = 32;

class MemoryPlanner {
 public:
  MemoryPlanner(const config::Run& run, const Resources& ranks, Purpose purpose, Axes axes)
      : run_(run),
        settings_(run.memory()),
        ranks_(ranks),
        training_(purpose.trains()),
        axes_(std::move(axes)),
        length_(purpose.items.sides * run.data().sequence_length()),
        result_{{layout_with(training_ ? run.parallel().spare_slots() : 0)}} {
    for (int stage = 0; stage < axes_.pipeline; ++stage)
      stages_.emplace_back(run, ranks, purpose, axes_, stage);
  }

  MemoryPlan plan_memory() {
    set_micro_batch(run_.train().has_micro_batch() ? run_.train().micro_batch() : 1);
    if (training_) result_.options.logit_rows = settings_.logit_rows();
    economise_for(kLeastGoodLoad);
    if (!fits(kLeastGoodLoad)) economise_for(1);
    save_in_background();
    if (!run_.train().has_micro_batch()) grow_micro_batch();
    pair_passes();
    split_backward();
    add_spare_slots();
    if (!settings_.has_logit_rows()) grow_logit_rows();
    limit_load();
    batch_offloaded_updates();
    result_.memory = use_at(result_.load_limit);
    result_.shortage = shortage(result_.memory);
    const int64_t on_host = std::llround(host_bytes_of(result_.memory, ranks_));
    result_.spare_host_bytes = larger(0, ranks_.whole_host_bytes - on_host) / 2;
    return result_;
  }

 private:
  ExpertLayout layout_with(int spare_slots) const {
    return {ranks_.hosts, run_.model().experts().count(), run_.parallel().expert(),
            run_.parallel().rebalance_every() > 0 ? spare_slots : 0, axes_};
  }
  int64_t most_peers() const { return result_.layout.largest_ep_group(); }
  // That a rank has of a micro-batch, or of one half.
  int64_t rows_at_once() const {
    return divide_up(divide_up(result_.micro_batch, result_.options.halves ? 2 : 1) * length_,
                     axes_.context);
  }

  // The device and the host may be fullest in different stages.
  MemoryUse use_at(double load) const {
    std::vector<MemoryUse> all;
    for (const MemoryModel& stage : stages_) all.push_back(stage.use(result_, load));
    MemoryUse use = std::ranges::max(all, {}, &MemoryUse::reserved);
    for (const auto part : {&MemoryUse::on_host, &MemoryUse::save_copy, &MemoryUse::diagnostics})
      use.*part = std::ranges::max(all, {}, part).*part;
    use.uneven_load += std::ranges::max(all, {}, &MemoryUse::peak).peak() - use.peak();
    return use;
  }

  double possible(double load) const {
    return std::min(settings_.has_load_limit() ? settings_.load_limit() : load,
                    stages_.front().most_load(result_.layout));
  }
  bool fits(double load) const { return shortage(use_at(possible(load))).empty(); }

  static std::string lack(double needed, const char* where, double there, const char* whose) {
    return needed <= there
               ? ""
               : concat("a rank needs ", in_gib(needed), where, ", but ", whose, in_gib(there));
  }

  std::string device_shortage(const MemoryUse& use) const {
    const double budget = settings_.budget_gib() * (1 << 30);
    if (settings_.has_budget_gib() && use.peak() > budget) {
      return lack(use.peak(), " for its tensors", budget, "memory.budget_gib allows ");
    }
    if (ranks_.gpu_capability == 0) return "";
    return lack(use.reserved(), " on its GPU", real(larger(0, ranks_.device_bytes - nccl_bytes_)),
                "the libraries and any other processes leave ");
  }

  std::string shortage(const MemoryUse& use) const {
    if (std::string found = device_shortage(use); !found.empty()) return found;
    return lack(host_bytes_of(use, ranks_), " of host memory",
                static_cast<double>(ranks_.host_bytes), "its share is ");
  }

  // Recomputes and offloads as little as lets that load fit, or else as much as helps.
  void economise_for(double load) {
    ExecutionOptions& options = result_.options;
    options.resident_share = settings_.has_resident_share() ? settings_.resident_share() : 1;
    options.recompute = Recompute::kNothing;
    for (const auto& [setting, recompute] :
         {std::pair(config::Memory::EXPERTS, Recompute::kExperts),
          {config::Memory::BLOCKS, Recompute::kBlocks}}) {
      const bool needed = settings_.recompute() == config::Memory::AUTO && !fits(load);
      if (training_ && (needed || settings_.recompute() == setting)) options.recompute = recompute;
    }
    // On the CPU, the host's memory is another place only if the device has a budget of its own.
    if (settings_.has_resident_share() ||
        (ranks_.gpu_capability == 0 && !settings_.has_budget_gib()))
      return;
    const double all_resident = use_at(possible(load)).peak();
    for (int percent = 95; percent >= 0 && !fits_device(load); percent -= 5)
      options.resident_share = percent / 100.0;
    if (use_at(possible(load)).peak() > all_resident) options.resident_share = 1;
  }

  bool fits_device(double load) const { return device_shortage(use_at(possible(load))).empty(); }

  // On the CPU the copy takes memory from the passes, so it must leave them as much again.
  void save_in_background() {
    result_.saves_in_background = training_ && run_.checkpoint().background();
    MemoryUse use = use_at(possible(kLeastGoodLoad));
    if (ranks_.gpu_capability == 0) use.save_copy *= 2;
    if (host_bytes_of(use, ranks_) > static_cast<double>(ranks_.host_bytes))
      result_.saves_in_background = false;
  }

  void set_micro_batch(int64_t wanted) {
    // Rows are numbered in 32 bits, one for each choice, and a rank may receive all of its group's.
    const int64_t addressable =
        INT32_MAX / 2 /
        (divide_up(length_, axes_.context) * run_.model().router().top_k() * most_peers());
    result_.micro_batch = larger(1, std::min({wanted, result_.samples(run_), addressable}));
    const bool hides = run_.parallel().overlap() && most_peers() > 1;
    ExecutionOptions& options = result_.options;
    // Holding the weight gradients of a whole encoder would double its memory.
    options.holds_first_gradients = run_.parallel().overlap() && result_.layout.ranks() > 1 &&
                                    !takes_media(run_.model()) && axes_.pipeline == 1 &&
                                    !axes_.shards_weights;
    options.halves = hides && training_ && result_.micro_batch > 1;
    options.chunks = options.halves || !hides ? 1 : 2;
    if (hides && run_.parallel().has_chunks()) options.chunks = run_.parallel().chunks();
  }

  void grow_micro_batch() {
    // A pipeline needs many micro-batches more than large ones. Two sequences can still take turns.
    const int64_t share = result_.samples(run_);
    const int64_t most =
        axes_.pipeline == 1
            ? share
            : larger(share / (kAmpleMicroBatches * axes_.pipeline),
                     share >= 4 * int64_t{axes_.pipeline} && most_peers() > 1 ? 2 : 1);
    Range candidates{1, most + 1};
    while (candidates.size() > 1) {
      const int64_t middle = candidates.begin + candidates.size() / 2;
      set_micro_batch(middle);
      (fits(kAmpleLoad) ? candidates.begin : candidates.end) = middle;
    }
    set_micro_batch(candidates.begin);
  }

  // Two passes cannot share the room for gathered or offloaded weights. Beside a teacher or an
  // encoder the backward pass would release nothing, and sparse attention's exchanges go by the
  // data.
  void pair_passes() {
    const config::Model& model = run_.model();
    const int64_t count = result_.micro_batches(run_);
    const ExecutionOptions unpaired = result_.options;
    if (!training_ || !run_.parallel().overlap() || (most_peers() == 1 && axes_.context == 1) ||
        count < 2 * int64_t{axes_.pipeline} || axes_.shards_weights ||
        unpaired.resident_share < 1 || has_teacher(run_) || takes_media(model) ||
        (axes_.context > 1 && model.attention().indexer().top_k() > 0))
      return;
    result_.options.pairs = true;
    // Chunks still serve the passes that have no partner, and a recomputed block's gradients.
    if (!run_.parallel().has_chunks() && count >= kAmpleMicroBatches / 2 * axes_.pipeline &&
        unpaired.recompute != Recompute::kBlocks)
      result_.options.chunks = 1;
    if (!fits(kLeastGoodLoad)) result_.options = unpaired;
  }

  // Weight gradients that wait need their weights in place, and an encoder's would double its
  // memory. With all-to-alls to hide, they are better used for that until the pipeline drains.
  void split_backward() {
    using Splitting = ExecutionOptions::Splitting;
    ExecutionOptions& options = result_.options;
    if (axes_.pipeline == 1 || axes_.shards_weights || options.resident_share < 1 ||
        options.recompute == Recompute::kBlocks || takes_media(run_.model()) ||
        !run_.parallel().overlap())
      return;
    options.splitting = most_peers() > 1 || options.pairs ? Splitting::kLast : Splitting::kAll;
    if (!fits(kLeastGoodLoad)) options.splitting = Splitting::kNone;
  }

  // They may take some of the room for uneven load, which they prevent.
  void add_spare_slots() {
    if (!training_ || run_.parallel().has_spare_slots()) return;
    for (int spare = kSpareSlots; spare >= 0; --spare) {
      result_.layout = layout_with(spare);
      if (fits((kLeastGoodLoad + kAmpleLoad) / 2)) return;
    }
  }

  // Each chunk of the head reads its weights twice, and reads and writes their fp32 gradient. So a
  // GPU takes as few chunks as there is room for.
  void grow_logit_rows() {
    if (!training_ || ranks_.gpu_capability == 0 || !run_.model().heads().language()) return;
    ExecutionOptions& options = result_.options;
    const int64_t usual = ops::logit_rows_at_once(ranks_.tiling, run_.model().vocabulary());
    const int64_t rows = rows_at_once();
    // Some of cuBLASLt's kernels fail on a matrix of 2³¹ elements.
    const int64_t addressable = INT32_MAX / padded_width(run_.model().vocabulary(), ranks_.tiling);
    const int64_t most = std::clamp(addressable - addressable % ops::kLogitRowsInWave, usual,
                                    larger(usual, kMostLogitRows));
    for (int64_t chunks = divide_up(rows, most); chunks < divide_up(rows, usual); ++chunks) {
      options.logit_rows = round_up(divide_up(rows, chunks), ops::kLogitRowsInWave);
      if (fits_device(kAmpleLoad)) return;
    }
    options.logit_rows = 0;
  }

  // The batches take only the memory that the passes have left by then.
  void batch_offloaded_updates() {
    if (!training_ || result_.options.resident_share == 1) return;
    const auto use = [&] { return use_at(result_.load_limit); };
    const MemoryUse unbatched = use();
    int64_t& bytes = result_.options.offloaded_batch_bytes;
    bytes = smaller(kLargestOffloadedBatch, std::llround(unbatched.on_host / kFewestBatches));
    while (bytes > 0 && use().activations > unbatched.activations) bytes /= 2;
  }

  void limit_load() {
    const double most = stages_.front().most_load(result_.layout);
    double good = fits(most) ? most : 1;
    for (double bad = most; bad - good > 0.01;) {
      const double middle = (good + bad) / 2;
      (fits(middle) ? good : bad) = middle;
    }
    result_.load_limit = possible(good);
    if (result_.load_limit == most && !settings_.has_load_limit()) return;
    const auto choices = static_cast<double>(rows_at_once() * run_.model().router().top_k());
    result_.options.most_rows =
        larger(1, std::llround(std::min(result_.load_limit * choices, INT32_MAX / 2.0)));
  }

  const config::Run& run_;
  const config::Memory& settings_;
  const Resources& ranks_;
  bool training_;
  Axes axes_;
  std::deque<MemoryModel> stages_;
  int64_t length_;
  MemoryPlan result_;
  int64_t nccl_bytes_ = nccl_buffer_bytes(run_, result_.layout, training_);
};

}  // namespace

MemoryPlan plan_memory(const config::Run& run, const Resources& ranks, Purpose purpose) {
  if (!purpose.trains()) return MemoryPlanner(run, ranks, purpose, {}).plan_memory();
  const auto count = static_cast<int>(ranks.hosts.size());
  if (std::string objection = objection_to_axes(run, count); !objection.empty()) {
    MemoryPlan none = MemoryPlanner(run, ranks, purpose, {}).plan_memory();
    none.shortage = std::move(objection);
    return none;
  }
  const auto plan_with = [&](int virtual_stages) {
    return MemoryPlanner(run, ranks, purpose, axes_of(run, count, purpose.items, virtual_stages))
        .plan_memory();
  };
  MemoryPlan plain = plan_with(std::max(1, run.parallel().virtual_stages()));
  const int stages = plain.layout.axes().pipeline;
  if (stages == 1 || run.parallel().has_virtual_stages() ||
      4 * stages > most_chunks(run.model()) - 2 ||
      plain.micro_batches(run) >= kAmpleMicroBatches * stages)
    return plain;
  MemoryPlan interleaved = plan_with(2);
  const bool is_free = interleaved.fits() &&
                       interleaved.options.recompute == plain.options.recompute &&
                       interleaved.options.resident_share == plain.options.resident_share &&
                       interleaved.micro_batch == plain.micro_batch;
  return is_free ? interleaved : plain;
}

double host_bytes_of(const MemoryUse& memory, const Resources& ranks) {
  return memory.on_host + memory.save_copy + memory.diagnostics + memory.samples +
         (ranks.gpu_capability == 0 ? memory.reserved() : 0);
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
