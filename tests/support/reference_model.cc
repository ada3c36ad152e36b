#include "tests/support/reference_model.h"

#include <cmath>

#include "runtime/base/error.h"

namespace moiety::reference {
namespace {

Rows scaled(Rows rows, double factor) {
  for (Row& row : rows) row = add(Row(row.size()), row, factor);
  return rows;
}

struct Walk {
  const config::Model& model;
  const Weights& weights;
  const Batch& batch;
  ModelResult result = {};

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
    Rows qkv = norm_and_rotate(
        linear(x, matrix(name + "qkv", model.width()), vector(name + "qkv_bias")), heads, documents,
        model.attention().rope_theta(), vector(name + "query_norm"), vector(name + "key_norm"),
        model.norm_epsilon());
    for (Row& row : qkv) {
      for (int64_t i = 0; i < heads.query_width() && model.attention().has_scale(); ++i)
        row[i] *= model.attention().scale() * std::sqrt(heads.size);
    }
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
    for (const auto& [key, sum] :
         {std::pair("balance_loss", losses[0]),
          {"importance_loss", losses[1]},
          {"z_loss", losses[2]},
          {"diversity_loss", diversity(outputs, batch.lengths)},
          {"router_diversity_loss", sequences * diversity({router_weight}, {1})}}) {
      result.terms[key] += sum / (sequences * moe_layer_count(model));
    }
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
  x = scaled(x, model.embedding_scale());
  for (int layer = 0; layer < model.layers(); ++layer) {
    const std::string name = concat("layers.", layer, ".");
    x = add(x,
            scaled(walk.attend(walk.norm(x, name + "attention_norm"), name + "attention.", layer),
                   model.residual_scale()));
    const Rows normed = walk.norm(x, name + "feed_forward_norm");
    x = add(x, scaled(is_moe_layer(model, layer)
                          ? walk.experts(normed, name)
                          : walk.feed_forward(normed, name + "dense.", model.dense().width()),
                      model.residual_scale()));
  }
  walk.result.logits =
      linear(walk.norm(x, "final_norm"),
             model.tie_embeddings() ? embedding : walk.matrix("head", model.width()));
  walk.result.logits = scaled(walk.result.logits, 1 / model.logit_divisor());
  walk.result.terms["lm_loss"] =
      cross_entropy(walk.result.logits, batch.targets) / static_cast<double>(batch.target_count());
  return walk.result;
}

}  // namespace moiety::reference
