#include "model/decoder/decoder.h"

#include "model/config/expert_sets.h"

namespace moiety {
namespace {

std::deque<Block> declare_blocks(const config::Model& model, const config::Lora& lora,
                                 const Scope& scope, ParameterStore& store) {
  std::deque<Block> blocks;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const size_t first = store.all().size();
    blocks.emplace_back(decoder_block(model, layer), layer,
                        scope.within(concat("layers.", layer)).as_next_unit());
    apply_lora(model, lora, store, first);  // at once, since units count up through the store
  }
  return blocks;
}

int64_t trained_size(const ParameterStore& store, bool of_experts) {
  int64_t size = 0;
  for (const Parameter& parameter : store.all()) {
    if (parameter.held && parameter.trained && parameter.of_experts() == of_experts)
      size += element_count(parameter.shape);
  }
  return size;
}

}  // namespace

Decoder::Decoder(config::Model model, ParameterStore& store, const config::Lora& lora)
    : model_(std::move(model)),
      scope_(store, model_.init_deviation()),
      embedding_(model_, scope_),
      blocks_(declare_blocks(model_, lora, scope_, store)),
      head_(model_, embedding_.table(), scope_.as_next_unit()) {
  for (int depth = 1; depth <= model_.mtp().layers(); ++depth) {
    mtp_.emplace_back(model_, depth, embedding_, head_,
                      scope_.within(concat("layers.", model_.layers() + depth - 1)).as_next_unit());
  }
  apply_lora(model_, lora, store, 0);
  store.all()[embedding_.table().index].read_by_head =
      !mtp_.empty() || (model_.tie_embeddings() && model_.heads().language());
}

void Decoder::forward(Schedule<Pass>& schedule, const ReadStates& read) const {
  schedule.begin(embedding_);
  for (const Block& block : blocks_) schedule.run(block);
  schedule.end(head_, read);
}

void Decoder::predict_ahead(Schedule<Pass>& schedule, const ReadAhead& read) const {
  int depth = 0;
  for (const MtpLayer& layer : mtp_) {
    ++depth;
    schedule.run(layer);
    schedule.end(layer.end(),
                 [&](const Pass& pass, const Var& states) { read(pass, states, depth); });
  }
}

std::vector<Cost> Decoder::costs_so_far(Workload work, Range units) const {
  embedding_.add_context(work);
  work.in_flight = cost_of(blocks_, work).in_flight;
  for (const MtpLayer& layer : mtp_)
    work.in_flight = std::max(work.in_flight, layer.cost(work).in_flight);
  std::vector<Cost> costs = moiety::costs_so_far(blocks_, work, units);
  Cost& cost = costs.emplace_back(costs.back());
  const bool has_head = head_.unit() < units.end;
  if (has_head && work.context > 1 && (!work.with_backward || work.reads_whole_sequences)) {
    Workload gathered = work.unshared();
    gathered.sequences = work.halves() * divide_up(work.half_sequences(), work.context);
    cost.scratch = std::max(cost.scratch, head_.cost(gathered).scratch +
                                              2 * gathered.tokens() * work.bytes(model_.width()));
  }
  if (has_head) cost.then(head_.cost(work));
  if (has_head && work.with_backward) {
    // The states before each have a gradient waiting, and some their scaled copy.
    const Cost waiting{.saved = 3 * work.tokens() * work.bytes(model_.width())};
    for (const MtpLayer& layer : mtp_)
      cost.then(waiting).then(layer.cost(work)).then(head_.cost(work));
  }
  // While the first block's weight gradients wait, it releases nothing.
  Cost first;
  if (work.with_backward && work.options.holds_first_gradients && !work.recomputes_blocks()) {
    for (const Sublayer& sublayer : blocks_.front().sublayers()) {
      const Cost own = sublayer.cost(work);
      first = {.saved = first.saved + own.saved + own.saved_if_deferred,
               .scratch = std::max(first.scratch, own.scratch)};
    }
  }
  const Cost start = units.begin == 0 ? embedding_.cost(work) : Cost();
  // At all times: the residual stream, its gradient and a branch; ids, positions, targets and keys;
  // and with context parallelism, all spans and modalities.
  const double always = work.tokens() * (3 * work.bytes(model_.width()) + 12 * kWord) +
                        (work.context > 1 ? work.unshared().tokens() * 2 * kWord : 0);
  for (Cost& each : costs) {
    each.scratch = std::max(each.scratch, first.peak() - each.saved);
    each = Cost(start).then(each);
    each.scratch += always + each.tables;
  }
  return costs;
}

void Decoder::update_selection_bias(std::span<const double> chosen) const {
  const auto update = [&](const Block& block) {
    for (const Sublayer& sublayer : block.sublayers()) {
      if (const auto* moe = dynamic_cast<const Moe*>(&sublayer.module()))
        moe->router().update_bias(chosen);
    }
  };
  std::ranges::for_each(blocks_, update);
  std::ranges::for_each(mtp_, update, &MtpLayer::block);
}

int64_t ModelOutline::untrained_size() const {
  int64_t size = 0;
  for (const Parameter& parameter : parameters.all()) {
    // transformers does not count its buffers.
    if (!parameter.trained && !parameter.name.ends_with("selection_bias") &&
        !parameter.name.ends_with(".scale"))
      size += parameter.global_size();
  }
  return size;
}

int64_t ModelOutline::replicated_size() const { return trained_size(parameters, false); }
int64_t ModelOutline::expert_size() const { return trained_size(parameters, true); }
int64_t ModelOutline::total_size() const {
  return replicated_size() + untrained_size() +
         expert_size() * decoder.settings().experts().count();
}
int64_t ModelOutline::active_size() const {
  return replicated_size() + untrained_size() +
         std::llround(real(expert_size()) * experts_per_token(decoder.settings()));
}

}  // namespace moiety
