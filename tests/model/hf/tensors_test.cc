#include "model/hf/tensors.h"

#include "model/config/architecture.h"
#include "model/decoder/decoder.h"
#include "model/hf/config.h"
#include "runtime/base/random.h"
#include "tests/support/program.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

config::Model resolved(const std::string& json) {
  config::Model model = parse_hf_config(json, "config.json").model;
  resolve_architecture(model);
  return model;
}

// The totals are transformers' for Mixtral-8x7B and Qwen1.5-MoE-A2.7B.
TEST(HfTensors, PublishedModelsHaveTheirPublishedSize) {
  EXPECT_EQ(ModelOutline(resolved(R"({"model_type": "mixtral"})")).total_size(), 46'702'792'704);
  EXPECT_EQ(ModelOutline(resolved(R"({"model_type": "mixtral"})")).active_size(),
            46'702'792'704 - int64_t{32} * 6 * 3 * 4096 * 14336);
  EXPECT_EQ(ModelOutline(resolved(R"({"model_type": "qwen2_moe"})")).total_size(), 14'315'784'192);
}

// Whatever the architecture and wherever a weight is cut, each element has one place.
TEST(HfTensors, CoverEveryElementOfTheDecoderOnce) {
  const Words options{"model.tie_embeddings=true",         "model.attention.qk_norm=PER_HEAD",
                      "model.attention.qk_norm=ALL_HEADS", "model.attention.qkv_bias=true",
                      "model.attention.output_bias=true",  "model.dense.layers=1",
                      "model.router.bias_rate=0",          "model.experts.shared_gate=true"};
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Words settings{"model.experts.shared_width=5"};
    for (size_t i = 0; i < options.size(); ++i) {
      if (random_bits(seed, i) % 2 == 0) settings.push_back(options[i]);
    }
    const Rig rig(small_run(settings));
    const auto pieces = hf_pieces(rig.run.model(), *find_hf_family("ernie4_5_moe"));
    int64_t trained = 0;
    for (const Slice& slice : rig.model.store.value_slices()) {
      const int64_t size = slice.elements.size();
      const auto cut = static_cast<int64_t>(random_bits(seed, trained) % size);
      trained += slice.parameter->trained ? size : 0;
      std::vector<int> ours(size);
      for (const HfPiece& piece : pieces) {
        if (piece.key != slice.key()) continue;
        const HfTensor& tensor = piece.tensors.front();
        EXPECT_EQ(piece.key_shape, slice.parameter->shape) << tensor.name;
        std::vector<int> theirs(element_count(tensor.shape));
        for (const Range part : {Range{0, cut}, Range{cut, size}}) {
          for (const auto& [elements, first] : tensor.runs(part)) {
            for (int64_t i = 0; i < elements.size(); ++i) {
              ++ours.at(elements.begin + i);
              ++theirs.at(first + i);
            }
          }
        }
        EXPECT_EQ(std::ranges::count(theirs, 1), std::ssize(theirs)) << tensor.name;
      }
      EXPECT_EQ(std::ranges::count(ours, 1), size) << slice.key();
    }
    EXPECT_EQ(ModelOutline(rig.run.model()).total_size(), trained);
  }
}

TEST(HfTensors, AParameterWithoutANameIsAnError) {
  const ModelOutline outline(resolved(R"({"model_type": "mixtral"})"));
  const HfNames names{"model.layers.",
                      {{"embedding", "a"},
                       {"attention_norm", "b"},
                       {"attention.qkv:q", "c"},
                       {"attention.qkv:k", "d"}}};
  const auto walk = [&] {
    for (const Parameter& each : outline.parameters.all())
      names.pieces_of(each, outline.decoder.settings());
  };
  EXPECT_THAT(walk, testing::ThrowsMessage<std::logic_error>(
                        testing::HasSubstr("layers.0.attention.qkv has no name")));
}

}  // namespace
}  // namespace moiety::test
