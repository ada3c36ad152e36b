#include "launcher/job/memory.h"

#include "absl/strings/str_format.h"
#include "model/footprint.h"

namespace moiety {
namespace {

std::string in_gib(int64_t bytes) {
  return absl::StrFormat("%.1f GiB", static_cast<double>(bytes) / (1 << 30));
}

// The logits of one chunk and the attention scores of one block.
int64_t scratch_bytes(const config::Run& run, const LocalModel& model) {
  const Tiling& tiling = model.store.device().tiling();
  const int64_t heads = tiling.small_tasks ? model.store.device().compute().workers()
                                           : run.model().attention().kv_heads();
  return size_of(model.store.precision()) *
             larger(tiling.logits, 512 * int64_t{run.model().vocabulary()}) +
         12 * heads * tiling.attention_queries * run.data().sequence_length();
}

}  // namespace

int64_t state_bytes(const LocalModel& model, bool training) {
  int64_t bytes = 0;
  for (const Parameter& parameter : model.store.all()) {
    const DType dtype = model.store.dtype_of(parameter);
    bytes += parameter.size() * size_of(dtype);
    if (!training || !parameter.trained) continue;
    const int holders =
        parameter.of_experts() ? model.group.placement().sets() : model.world().size();
    const int64_t fp32_bytes = parameter.size() * size_of(DType::kF32);
    bytes += fp32_bytes + fp32_bytes * (dtype == DType::kF32 ? 2 : 3) / holders;
  }
  return bytes;
}

int64_t choose_micro_batch(const config::Run& run, const LocalModel& model, int64_t budget,
                           bool training) {
  const World& world = model.world();
  const int64_t state = state_bytes(model, training);
  // Rows are numbered in 32 bits, one for each choice, and a rank may receive all of its set's.
  const int64_t length = run.data().sequence_length();
  const int64_t peers = std::ssize(model.group.peers());
  const int64_t addressable = (INT32_MAX / 2) / (length * run.model().router().top_k() * peers);
  world.together("planning memory", [&] {
    if (state > budget) {
      refuse("the model needs ", in_gib(state),
             " on a rank before any activations, but a rank has ", in_gib(budget),
             " to use. Use more ranks, a larger parallel.expert or a smaller model");
    }
    if (addressable == 0) refuse("data.sequence_length is too long for so many choices and ranks");
  });
  const int64_t per_sequence =
      length * activation_bytes_per_token(
                   run.model(),
                   {model.store.precision(), run.loss().diversity() != 0, static_cast<int>(peers)});
  // A quarter is left for ranks that the router loads more than the rest.
  const int64_t fitting = (budget - state - scratch_bytes(run, model)) / 4 * 3 / per_sequence;
  const int64_t wanted = run.train().has_micro_batch() ? run.train().micro_batch() : fitting;
  const int64_t share = divide_up(run.train().global_batch(), world.size());
  return world.minimum(larger(1, smaller(smaller(wanted, share), addressable)), "planning memory");
}

}  // namespace moiety
