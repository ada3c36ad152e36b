#include "tests/support/reference_model.h"

#include "launcher/metrics/step_report.h"

namespace moiety::reference {
namespace {

struct Walk {
  const config::Model& model;
  const Weights& weights;
  const Batch& batch;
  ModelResult result = {{}, Row(kZ + 1), {}};

  Row vector(const std::string& key) const {
    return weights.contains(key) ? weights.at(key) : Row();
  }
  Rows matrix(const std::string& key, int64_t inputs) const {
    return to_rows(weights.at(key), inputs);
  }
  Rows norm(const Rows& x, const std::string& key) const {
    return rms_norm(x, weights.at(key), model.norm_epsilon());
  }

  Rows attend(const Rows& x, const std::string& name, int layer) const {
    const Heads heads = heads_of(model);
    std::vector<int64_t> documents;
    for (const Range rows : batch.documents()) documents.push_back(rows.size());
    const Rows qkv = norm_and_rotate(
        linear(x, matrix(name + "qkv", model.width()), vector(name + "qkv_bias")), heads, documents,
        model.attention().rope_theta(), vector(name + "query_norm"), vector(name + "key_norm"),
        model.norm_epsilon());
    return linear(attention(qkv, heads, documents, window_of(model, layer)),
                  matrix(name + "output", heads.query_width()), vector(name + "output_bias"));
  }

  Rows feed_forward(const Rows& x, const std::string& name, int64_t inner_width) const {
    Rows inner = linear(x, matrix(name + "up", model.width()));
    for (Row& row : inner) row = swiglu(row);
    return linear(inner, matrix(name + "down", inner_width));
  }

  Rows shared(const Rows& x, const std::string& name) const {
    Rows y = feed_forward(x, name, model.experts().shared_width());
    if (!model.experts().shared_gate()) return y;
    const Rows logits = linear(x, matrix(name + "gate", model.width()));
    for (size_t i = 0; i < y.size(); ++i)
      y[i] = add(Row(model.width()), y[i], sigmoid(logits[i][0]));
    return y;
  }

  Rows experts(const Rows& x, const std::string& name) {
    const config::Router& router = model.router();
    const int count = model.experts().count();
    const RouterSettings settings{router.top_k(), router.scoring() == config::Router::SIGMOID,
                                  router.renormalize(), vector(name + "router.selection_bias")};
    const Rows router_weight = matrix(name + "router.weight", model.width());
    const Rows logits = linear(x, router_weight);
    const Routed routed = route(logits, settings);
    const Choices kept =
        drop_over_capacity(routed.choices, batch.lengths, count, router.capacity_factor());
    std::vector<Rows> up;
    std::vector<Rows> down;
    for (int expert = 0; expert < count; ++expert) {
      up.push_back(matrix(concat(name, "experts.", expert, ".up"), model.width()));
      down.push_back(matrix(concat(name, "experts.", expert, ".down"), model.experts().width()));
    }
    const Outputs outputs = run_experts(x, kept, up, down);

    const auto sequences = static_cast<double>(batch.lengths.size());
    const Row losses = router_losses(logits, settings, batch.lengths);
    result.terms = add(result.terms,
                       {0, losses[0], losses[1], diversity(outputs, batch.lengths),
                        sequences * diversity({router_weight}, {1}), losses[2]},
                       1 / (sequences * moe_layer_count(model)));
    std::vector<int64_t>& tokens = result.expert_tokens.emplace_back(count);
    for (const auto& chosen : kept) {
      for (const int32_t expert : chosen) {
        if (expert >= 0) ++tokens[expert];
      }
    }
    const Rows mixed = mix(outputs, routed.gates, model.width());
    return model.experts().shared_width() > 0 ? add(mixed, shared(x, name + "shared.")) : mixed;
  }
};

}  // namespace

ModelResult run_model(const config::Model& model, const Weights& weights, const Batch& batch) {
  Walk walk{model, weights, batch};
  const Rows embedding = walk.matrix("embedding", model.width());
  Rows x;
  for (const int32_t token : batch.tokens) x.push_back(embedding[token]);
  for (int layer = 0; layer < model.layers(); ++layer) {
    const std::string name = concat("layers.", layer, ".");
    x = add(x, walk.attend(walk.norm(x, name + "attention_norm"), name + "attention.", layer));
    const Rows normed = walk.norm(x, name + "feed_forward_norm");
    x = add(x, is_moe_layer(model, layer)
                   ? walk.experts(normed, name)
                   : walk.feed_forward(normed, name + "dense.", model.dense().width()));
  }
  walk.result.logits =
      linear(walk.norm(x, "final_norm"),
             model.tie_embeddings() ? embedding : walk.matrix("head", model.width()));
  walk.result.terms[kLanguage] =
      cross_entropy(walk.result.logits, batch.targets) / static_cast<double>(batch.target_count());
  return walk.result;
}

}  // namespace moiety::reference
