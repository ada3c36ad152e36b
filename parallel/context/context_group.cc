#include "parallel/context/context_group.h"

#include <numeric>

#include "runtime/ops/head_packing.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

constexpr const char* kTrade = "the all-to-all of context parallelism";

HeadColumns some_of(const HeadColumns& all, Range heads) {
  return {all.start_of(heads.begin), heads.size(), all.size, all.stride};
}

// The rows of `range` that lie in `own`, counted from its first.
Range overlap_in(Range own, Range range) {
  const auto inside = [&](int64_t row) { return std::clamp(row, own.begin, own.end) - own.begin; };
  return {inside(range.begin), inside(range.end)};
}

}  // namespace

HeadShare::HeadShare(const Heads& all, int64_t index, int64_t ranks) {
  const int64_t group = all.queries / all.keys;
  if (ranks <= all.keys) {
    keys = Range{0, all.keys}.part(index, ranks);
    queries = {keys.begin * group, keys.end * group};
  } else {
    const int64_t key = ((index + 1) * all.keys - 1) / ranks;
    const Range sharers = Range{0, ranks}.part(key, all.keys);
    queries = Range{key * group, (key + 1) * group}.part(index - sharers.begin, sharers.size());
    keys = {key, key + (queries.size() > 0 ? 1 : 0)};
  }
  heads = {queries.size(), keys.size(), all.size, all.value_size};
}

ContextGroup::ContextGroup(Communicator& communicator, const Mesh& mesh)
    : communicator_(communicator),
      ranks_(mesh.context_parallel_group(communicator.world().rank())),
      index_(communicator.world().rank() - ranks_.front()) {}

ops::Sequences ContextGroup::sequences(const std::vector<int64_t>& lengths) const {
  const auto all_gather = [this](const Tensor& own) {
    const Tensor all = own.like({size(), own.size()});
    if (own.size() == 0) return all;
    own.device().compute().copy(all.slice({index_, index_ + 1}).raw(), own.raw(), own.bytes());
    Work(communicator_,
         all_gather_rows("the sums of shared sequences", channel(), ranks_[index_], all), {})
        .wait();
    return all;
  };
  return {communicator_.device(), lengths, {size(), index_, all_gather}};
}

std::vector<Split> ContextGroup::to_heads(const std::vector<int64_t>& widths, int64_t rows) const {
  std::vector<Split> splits;
  Range sent;
  for (int peer = 0; peer < size(); ++peer) {
    sent = {sent.end, sent.end + part_of(rows).size() * widths[peer]};
    splits.push_back({ranks_[peer], sent, Range{0, rows}.part(peer, size())});
  }
  return splits;
}

Var ContextGroup::with_heads(Tape& tape, const Heads& all, const std::vector<SharedHeads>& inputs,
                             int64_t rows, const Mix& mix) const {
  const auto columns_of = [&](const HeadShare& share) {
    std::vector<HeadColumns> columns;
    for (const auto& [view, by_keys] : inputs)
      columns.push_back(some_of(view.columns, by_keys ? share.keys : share.queries));
    return columns;
  };
  ops::HeadPacking going;
  ops::HeadPacking returning;
  for (int peer = 0; peer < size(); ++peer) {
    const HeadShare share(all, peer, size());
    going.add_message(columns_of(share));
    returning.add_message({some_of({0, all.queries, all.value_size}, share.queries)});
  }
  std::vector<Var> sources;
  for (const SharedHeads& each : inputs) sources.push_back(each.view.var);
  const Tensor& like = sources.front().value;
  const Var arrived(like.like({rows, going.widths()[index_]}));
  AllToAll::run(tape, communicator_, kTrade, channel(), {going.pack(tape, sources), arrived},
                to_heads(going.widths(), rows));

  const HeadShare own(all, index_, size());
  std::vector<ops::HeadView> views;
  int64_t first = 0;
  for (const HeadColumns& each : columns_of(own))
    views.push_back(
        {arrived, {std::exchange(first, first + each.count * each.size), each.count, each.size}});
  const Var mixed = mix(views, own);
  const Var returned(like.like({like.rows() * all.output_width(), 1}));
  AllToAll::run(tape, communicator_, kTrade, channel(), {mixed, returned},
                reversed(to_heads(returning.widths(), rows)));
  return returning.unpack(tape, returned, like.rows());
}

Var ContextGroup::attention(Tape& tape, const ops::Qkv& qkv, int64_t rows,
                            ops::AttentionOptions options, const Attend& attend) const {
  const Heads all{qkv.q.columns.count, qkv.k.columns.count, qkv.q.columns.size, qkv.v.columns.size};
  return with_heads(tape, all, {{qkv.q, false}, {qkv.k, true}, {qkv.v, true}}, rows,
                    [&](const std::vector<ops::HeadView>& own, const HeadShare& share) {
                      options.first_query_head = share.queries.begin;
                      options.first_key_head = share.keys.begin;
                      if (share.queries.size() > 0)
                        return attend({own[0], own[1], own[2]}, options);
                      // It must require a gradient if the other ranks' results do.
                      Var nothing(own[0].var.value.like({rows, 0}));
                      tape.record({own[0].var, options.bias.table, options.sinks}, {nothing},
                                  [] {});
                      return nothing;
                    });
}

Var ContextGroup::all_rows(Tape& tape, const Var& x, int64_t rows) const {
  const Var copies = ops::join_rows(tape, std::vector(size(), x));
  std::vector<Split> splits;
  for (int peer = 0; peer < size(); ++peer)
    splits.push_back({ranks_[peer], Range{0, copies.value.rows()}.part(peer, size()),
                      Range{0, rows}.part(peer, size())});
  Var all(x.value.like({rows, x.value.width()}));
  AllToAll::run(tape, communicator_, kTrade, channel(), {copies, all}, splits);
  return all;
}

Var ContextGroup::whole_sequences(Tape& tape, const Var& x,
                                  const std::vector<int64_t>& lengths) const {
  std::vector<int64_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  const auto rows_of_sequences = [&](int peer) {
    const Range own = Range{0, std::ssize(lengths)}.part(peer, size());
    return Range{starts[own.begin], starts[own.end]};
  };
  std::vector<Split> splits;
  for (int peer = 0; peer < size(); ++peer) {
    splits.push_back(
        {ranks_[peer], overlap_in(part_of(starts.back()), rows_of_sequences(peer)),
         overlap_in(rows_of_sequences(index_), Range{0, starts.back()}.part(peer, size()))});
  }
  Var whole(x.value.like({rows_of_sequences(index_).size(), x.value.width()}));
  // A view, since x has other uses.
  AllToAll::run(tape, communicator_, kTrade, channel(),
                {ops::split_rows(tape, x, 1).front(), whole}, splits);
  return whole;
}

}  // namespace moiety
