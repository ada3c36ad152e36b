#include "model/hf_description.h"

#include "model/architecture.h"
#include "model/hf_config.h"
#include "model/hf_tensors.h"
#include "runtime/core/random.h"
#include "tests/support/program.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

ExportChoice export_of(const Words& settings) {
  return choose_export_family(small_run(settings).model());
}

TEST(HfExport, ChoosesAFamilyThatHoldsEverySetting) {
  const std::string unbiased = "model.router.bias_rate=0";
  for (const auto& [settings, family] : std::vector<std::pair<Words, std::string>>{
           {{}, "ernie4_5_moe"},
           {{"model.router.scoring=SIGMOID"}, "glm4_moe"},
           {{"model.router.scoring=SIGMOID", unbiased}, "glm4_moe"},
           {{unbiased, "model.attention.window=3"}, "mixtral"},
           {{unbiased, "model.attention.qk_norm=PER_HEAD"}, "qwen3_moe"},
           {{unbiased, "model.attention.qk_norm=ALL_HEADS", "model.width=24"}, "olmoe"},
           {{unbiased, "model.attention.window=3", "model.attention.full_layers=0"}, "qwen2_moe"},
           {{"model.experts.count=0", "model.width=24"}, "llama"},
           {{"model.dense.layers=[1,0]", "model.attention.qkv_bias=true"}, "qwen2"}}) {
    const ExportChoice choice = export_of(settings);
    ASSERT_NE(choice.family, nullptr) << choice.explanation;
    EXPECT_EQ(choice.family->name, family);
  }
}

TEST(HfExport, NamesWhatNoFamilyHolds) {
  for (const auto& [settings, named] : std::vector<std::pair<Words, std::string>>{
           {{"model.router.capacity_factor=1.5"}, "model.router.capacity_factor=1.5"},
           {{"model.attention.qk_norm=PER_HEAD"},
            "qwen3_moe cannot hold model.router.selection_bias"},
           {{"model.attention.window=3"}, "model.attention.window=3"},
           {{"model.experts.shared_width=12"}, "model.experts.shared_width=12"},
           {{"model.layers=5", "model.dense.layers=[2]"}, "model.dense.layers"},
           {{"model.router.bias_rate=0", "model.attention.qk_norm=ALL_HEADS"},
            "olmoe cannot hold model.attention.head_size=6"}}) {
    const ExportChoice choice = export_of(settings);
    EXPECT_EQ(choice.family, nullptr);
    EXPECT_THAT(choice.explanation, testing::HasSubstr(named));
  }
}

ParameterCounts counts_of(const std::string& json) {
  config::Model model = parse_hf_config(json, "config.json").model;
  resolve_architecture(model);
  return count_parameters(model);
}

// The totals are transformers' for Mixtral-8x7B and Qwen1.5-MoE-A2.7B.
TEST(HfTensors, PublishedModelsHaveTheirPublishedSize) {
  EXPECT_EQ(counts_of(R"({"model_type": "mixtral"})").total, 46'702'792'704);
  EXPECT_EQ(counts_of(R"({"model_type": "mixtral"})").active,
            46'702'792'704 - int64_t{32} * 6 * 3 * 4096 * 14336);
  EXPECT_EQ(counts_of(R"({"model_type": "qwen2_moe"})").total, 14'315'784'192);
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
    const auto tensors = hf_tensors(rig.run.model(), *find_hf_family("ernie4_5_moe"));
    int64_t trained = 0;
    for (const Slice& slice : rig.model.store.value_slices()) {
      const int64_t size = slice.elements.size();
      const auto cut = static_cast<int64_t>(random_bits(seed, trained) % size);
      trained += slice.parameter->trained ? size : 0;
      std::vector<int> ours(size);
      for (const HfTensor& tensor : tensors) {
        if (tensor.key != slice.key()) continue;
        EXPECT_EQ(tensor.key_shape, slice.parameter->shape) << tensor.name;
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
    EXPECT_EQ(count_parameters(rig.run.model()).total, trained);
  }
}

}  // namespace
}  // namespace moiety::test
