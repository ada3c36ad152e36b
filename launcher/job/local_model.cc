#include "launcher/job/local_model.h"

#include "model/config/media_shape.h"
#include "parallel/pipeline/pipeline.h"

namespace moiety {
namespace {

// A span's last query stands at its last key.
Tensor positions_in(const Pass& pass) {
  std::vector<int32_t> positions;
  for (const auto& [queries, keys] : pass.spans) {
    for (int64_t i = keys.size() - queries.size(); i < keys.size(); ++i)
      positions.push_back(static_cast<int32_t>(i));
  }
  return Tensor::from_host(pass.device(), pass.own_part(positions));
}

}  // namespace

LocalModel::LocalModel(const config::Run& run, Communicator& link, DType precision,
                       const Choices& choices)
    : communicator(link),
      micro_batch(choices.micro_batch),
      seed(run.seed()),
      store(link.device(), precision),
      decoder(run.model(), store, run.lora()),
      group(link, store, choices.layout, choices.options) {
  decoder.head().set_logit_rows(choices.options.logit_rows);
  store.allocate(false);
  if (axes().context > 1) context_group.emplace(link, group.layout());
  if (const int64_t mib = run.data().media().feature_cache_mib(); mib > 0)
    features = std::make_unique<FeatureCache>(
        smaller(mib << 20, choices.spare_host_bytes),
        divide_up(larger(1, micro_batch), choices.options.halves ? 2 : 1));
}

const World& LocalModel::stage_world() const {
  if (axes().pipeline == 1) return world();
  if (!stage_world_) stage_world_ = world().split(group.stage());
  return *stage_world_;
}

Range LocalModel::own_sequences(int64_t count) const {
  if (!has_head()) return {};
  return context_group ? context_group->part_of(count) : Range{0, count};
}

Pass LocalModel::pass_over(Batch batch, ForwardHooks& hooks) const {
  Pass pass{.store = &store,
            .experts = &group,
            .hooks = &hooks,
            .features = features.get(),
            .context_group = context_group ? &*context_group : nullptr,
            .documents = batch.documents(),
            .sequences = context_group ? context_group->sequences(batch.lengths)
                                       : ops::Sequences(store.device(), batch.lengths)};
  for (const Range rows : pass.documents) pass.spans.push_back({rows, rows});
  pass.batch = std::make_shared<Batch>(std::move(batch));
  pass.positions = positions_in(pass);
  return pass;
}

std::vector<Batch> LocalModel::parts_of(const Batch& batch) const {
  return group.options().halves ? batch.halves() : std::vector{batch};
}

// For each part: its hidden states, and any features that cross-attention sees.
std::vector<Tensor> LocalModel::new_boundary(const std::vector<Batch>& parts) const {
  std::vector<Tensor> tensors;
  const auto add = [&](int64_t rows) {
    tensors.emplace_back(store.device(), store.precision(),
                         Shape{rows, decoder.settings().width()});
  };
  for (const Batch& part : parts) {
    const int64_t rows = std::ssize(part.tokens);
    add(context_group ? context_group->part_of(rows).size() : rows);
    if (has_gated_fusion(decoder.settings())) add(decoder.embedding().context_rows(part));
  }
  return tensors;
}

std::vector<Var> LocalModel::run_chunk(Tape& tape, std::vector<Pass> passes, int chunk,
                                       const std::vector<Var>& inputs,
                                       const Decoder::ReadStates& read,
                                       const Decoder::ReadAhead& read_ahead) const {
  const Range units = axes().units_of(chunk);
  const size_t parts = passes.size();
  const bool gated = has_gated_fusion(decoder.settings());
  for (const Var& input : inputs)
    input.grad->required = store.backward_reaches(static_cast<int>(units.begin) - 1);
  for (size_t part = 0; part < parts && gated && !inputs.empty(); ++part)
    passes[part].context.features = inputs[2 * part + 1];
  Schedule<Pass> schedule(tape, group, std::move(passes), units);
  for (size_t part = 0; part < parts && !inputs.empty(); ++part)
    schedule.stream(part) = ResidualStream(inputs[gated ? 2 * part : part]);
  decoder.forward(schedule, read);
  if (read_ahead) decoder.predict_ahead(schedule, read_ahead);
  std::vector<Var> outputs;
  for (size_t part = 0; part < parts && chunk + 1 < axes().chunks(); ++part) {
    outputs.push_back(schedule.stream(part).total(tape));
    if (gated) outputs.push_back(schedule.pass(part).context.features);
  }
  return outputs;
}

std::vector<Var> LocalModel::forward_in_training(Tape& tape, const Batch& batch, int chunk,
                                                 const std::vector<Var>& inputs,
                                                 ForwardHooks& hooks,
                                                 const Decoder::ReadStates& read,
                                                 const Decoder::ReadAhead& read_ahead) const {
  std::vector<Pass> passes;
  for (Batch& part : parts_of(batch)) {
    Pass& pass = passes.emplace_back(pass_over(std::move(part), hooks));
    pass.dropout_seed = seed;
    pass.is_half = group.options().halves;
  }
  passes.front().is_last_half = passes.size() == 1;
  return run_chunk(tape, std::move(passes), chunk, inputs, read, read_ahead);
}

// One stage after the other, so the others wait meanwhile.
Var LocalModel::states_of_rows(Tape& tape, const Pass& pass) const {
  const int stages = axes().pipeline;
  const int first = axes().chunk_of(0);
  Var result;
  for (int chunk = first; chunk < axes().chunks(); ++chunk) {
    if (chunk % stages != group.stage()) continue;
    const std::vector<Var> inputs =
        chunk == first ? std::vector<Var>()
                       : receive_from_stage(tape, communicator, group.layout(),
                                            (chunk - 1) % stages, new_boundary({*pass.batch}));
    const std::vector<Var> outputs = run_chunk(
        tape, {pass}, chunk, inputs, [&](const Pass&, const Var& found) { result = found; }, {});
    if (!outputs.empty())
      send_to_stage(tape, communicator, group.layout(), (chunk + 1) % stages, outputs);
  }
  return result;
}

Var LocalModel::states_of_sequences(Tape& tape, const Pass& pass, const Var& of_rows) const {
  return context_group && has_head()
             ? context_group->whole_sequences(tape, of_rows, pass.batch->lengths)
             : of_rows;
}

Tensor LocalModel::states(const Batch& batch, ForwardHooks& hooks) const {
  Tape tape(false);
  const Pass pass = pass_over(batch, hooks);
  return states_of_sequences(tape, pass, states_of_rows(tape, pass)).value;
}

Tensor LocalModel::next_logits(const std::vector<Prompt>& fed, KvCache& cache) const {
  require(fed.size() <= cache.lengths.size(), "generation: the cache has too few sequences");
  Batch batch;
  Pass pass{.store = &store, .experts = &group, .cache = &cache, .features = features.get()};
  std::vector<int32_t> last_rows;
  for (int64_t sequence = 0; sequence < std::ssize(cache.lengths); ++sequence) {
    const int64_t first = std::ssize(batch.tokens);
    const int64_t count = sequence < std::ssize(fed) ? std::ssize(fed[sequence].tokens) : 0;
    pass.documents.push_back({first, first + count});
    if (count == 0) continue;
    const auto& [tokens, media] = fed[sequence];
    const int64_t length = cache.lengths[sequence] += count;
    require(length <= cache.capacity, "generation: the cache is full");
    pass.spans.push_back(
        {pass.documents.back(), {sequence * cache.capacity, sequence * cache.capacity + length}});
    batch.lengths.push_back(count);
    batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
    for (const MediaItem& item : media)
      batch.media.emplace_back(item).rows = {first + item.rows.begin, first + item.rows.end};
    last_rows.push_back(static_cast<int32_t>(first + count - 1));
  }
  pass.sequences = {store.device(), batch.lengths};
  pass.batch = std::make_shared<Batch>(std::move(batch));
  pass.positions = positions_in(pass);
  Tape tape(false);
  return decoder.head().logits(states_of_rows(tape, pass).value, last_rows);
}

}  // namespace moiety
