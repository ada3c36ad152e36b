#include "model/hf/tensors.h"

#include "model/config/architecture.h"

namespace moiety {
namespace {

class TensorLister {
 public:
  TensorLister(const config::Model& model, const HfFamily& family)
      : model_(model), family_(family), width_(model.width()) {
    add("model.embed_tokens.weight", "embedding", {model.vocabulary(), width_});
    for (int layer = 0; layer < model.layers(); ++layer) {
      their_prefix_ = concat("model.layers.", layer, ".");
      our_prefix_ = concat("layers.", layer, ".");
      add("input_layernorm.weight", "attention_norm", {width_});
      add_attention();
      add("post_attention_layernorm.weight", "feed_forward_norm", {width_});
      if (is_moe_layer(model, layer)) {
        add_moe(concat(family.names.moe, "."));
      } else {
        add_feed_forward("mlp.", "dense.", model.dense().width());
      }
    }
    their_prefix_ = our_prefix_ = "";
    add("model.norm.weight", "final_norm", {width_});
    if (!model.tie_embeddings()) add("lm_head.weight", "head", {model.vocabulary(), width_});
  }

  std::vector<HfTensor> take() { return std::move(tensors_); }

 private:
  struct Part {
    std::string name;
    int64_t rows;
  };

  HfTensor& add(const std::string& name, const std::string& key, const Shape& shape) {
    const bool is_used = !key.empty() && element_count(shape) > 0;
    return tensors_.emplace_back(
        HfTensor{their_prefix_ + name, shape, is_used ? our_prefix_ + key : "", shape});
  }

  // Our weight is these tensors, one above the other. `row` is the shape of one row.
  std::span<HfTensor> add_stacked(const std::vector<Part>& parts, const std::string& key,
                                  const Shape& row) {
    const auto shape_of = [&](int64_t rows) {
      Shape shape = row;
      shape.insert(shape.begin(), rows);
      return shape;
    };
    int64_t rows = 0;
    for (const Part& part : parts) {
      add(part.name, key, shape_of(part.rows)).first = element_count(shape_of(rows));
      rows += part.rows;
    }
    const auto added = std::span(tensors_).last(parts.size());
    for (HfTensor& tensor : added) tensor.key_shape = shape_of(rows);
    return added;
  }

  void add_qkv(const std::string& kind, const std::string& key, const Shape& row) {
    const Heads heads = heads_of(model_);
    const auto parts = add_stacked({{"self_attn.q_proj." + kind, heads.query_width()},
                                    {"self_attn.k_proj." + kind, heads.key_width()},
                                    {"self_attn.v_proj." + kind, heads.key_width()}},
                                   key, row);
    if (family_.interleaves_rope)
      parts[0].interleaved_head = parts[1].interleaved_head = heads.size;
  }

  void add_attention() {
    const config::Attention& attention = model_.attention();
    const Heads heads = heads_of(model_);
    add_qkv("weight", "attention.qkv", {width_});
    if (attention.qkv_bias()) add_qkv("bias", "attention.qkv_bias", {});
    if (attention.qk_norm() != config::Attention::NONE) {
      const bool per_head = attention.qk_norm() == config::Attention::PER_HEAD;
      add("self_attn.q_norm.weight", "attention.query_norm",
          {per_head ? heads.size : heads.query_width()});
      add("self_attn.k_norm.weight", "attention.key_norm",
          {per_head ? heads.size : heads.key_width()});
    }
    add("self_attn.o_proj.weight", "attention.output", {width_, heads.query_width()});
    if (attention.output_bias()) add("self_attn.o_proj.bias", "attention.output_bias", {width_});
  }

  // Returns the gate, up and down matrices.
  std::span<HfTensor> add_feed_forward(const std::string& theirs, const std::string& ours,
                                       int64_t inner, const HfNames& names = {}) {
    add_stacked({{concat(theirs, names.gate, ".weight"), inner},
                 {concat(theirs, names.up, ".weight"), inner}},
                ours + "up", {width_});
    add(concat(theirs, names.down, ".weight"), ours + "down", {width_, inner});
    return std::span(tensors_).last(3);
  }

  void add_experts(const std::string& moe) {
    const int64_t count = model_.experts().count();
    const int64_t inner = model_.experts().width();
    const std::string fused = their_prefix_ + moe + "experts.";
    for (int32_t expert = 0; expert < count; ++expert) {
      const std::string part = concat("experts.", expert, ".");
      const auto matrices = add_feed_forward(moe + part, part, inner, family_.names);
      for (HfTensor& matrix : matrices) {
        matrix.expert = expert;
        matrix.fused = {fused + (&matrix == &matrices.back() ? "down_proj" : "gate_up_proj"),
                        {count, matrix.key_shape[0], matrix.key_shape[1]},
                        expert * element_count(matrix.key_shape) + matrix.first};
      }
    }
  }

  void add_moe(const std::string& moe) {
    const HfNames& names = family_.names;
    const config::Experts& experts = model_.experts();
    add(moe + "gate.weight", "router.weight", {experts.count(), width_}).is_router = true;
    if (names.selection_bias != nullptr) {
      HfTensor& bias =
          add(moe + names.selection_bias,
              model_.router().selection_bias() ? "router.selection_bias" : "", {experts.count()});
      if (names.bias_is_a_row) bias.shape = {1, experts.count()};
      bias.is_router = true;
      bias.trained = false;
    }
    add_experts(moe);
    if (experts.shared_width() > 0 || names.always_has_shared) {
      add_feed_forward(concat(moe, names.shared, "."), "shared.", experts.shared_width());
    }
    if (experts.shared_gate() || names.always_has_shared_gate) {
      add(moe + "shared_expert_gate.weight", experts.shared_gate() ? "shared.gate" : "",
          {1, width_});
    }
  }

  const config::Model& model_;
  const HfFamily& family_;
  int64_t width_;
  std::string their_prefix_;
  std::string our_prefix_;
  std::vector<HfTensor> tensors_;
};

}  // namespace

std::vector<HfTensor::Run> HfTensor::runs(Range elements) const {
  const Range saved_if_deferred{larger(elements.begin, first),
                                smaller(elements.end, first + element_count(shape))};
  if (saved_if_deferred.begin >= saved_if_deferred.end) return {};
  if (interleaved_head == 0) return {{saved_if_deferred, saved_if_deferred.begin - first}};
  // Row i of a head's first half is its row 2i there, and of its second half row 2i + 1.
  const int64_t width = element_count(shape) / shape.front();
  const int64_t half = interleaved_head / 2;
  std::vector<Run> result;
  for (int64_t begin = saved_if_deferred.begin; begin < saved_if_deferred.end;) {
    const int64_t row = (begin - first) / width;
    const int64_t in_head = row % interleaved_head;
    const int64_t their_row = row - in_head + 2 * (in_head % half) + in_head / half;
    const int64_t end = smaller(saved_if_deferred.end, first + (row + 1) * width);
    result.push_back({{begin, end}, their_row * width + (begin - first) % width});
    begin = end;
  }
  return result;
}

std::vector<HfTensor> hf_tensors(const config::Model& model, const HfFamily& family) {
  return TensorLister(model, family).take();
}

}  // namespace moiety
