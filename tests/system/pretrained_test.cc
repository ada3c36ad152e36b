#include <cmath>

#include "runtime/io/safetensors.h"
#include "tests/support/program.h"

namespace moiety::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class CommandPretrained : public CommandTest {
 protected:
  CommandPretrained() {
    std::vector<int32_t> ids(400);
    for (int32_t i = 0; i < 400; ++i) ids[i] = i * i % 251;
    folder.write("ids.npy", npy_file("<i4", "400,", bytes_of(ids)));
    folder.write("from.txtpb", R"(
      device: CPU
      model { pretrained: "start" }
      data { train { path: "ids.npy" } validation { path: "ids.npy" } sequence_length: 20 }
      train { steps: 1 global_batch: 7 }
      optimizer { learning_rate: 0 }
      parallel { threads: 1 })");
  }

  std::string succeed(const Words& arguments, int ranks = 0) const {
    const Outcome outcome = moiety(arguments, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }

  void expect_refusal(const Words& arguments, const std::string& named, int ranks = 0) const {
    const Outcome outcome = moiety(arguments, ranks);
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr(named));
    EXPECT_EQ(outcome.error_messages(), 1);
  }

  // Makes the Hugging Face folder "start".
  void publish(const Words& settings, const Words& options = {}) const {
    train("first", settings + Words{"train.steps=2"});
    succeed(Words{"export", "first", "start"} + options);
  }

  std::vector<float> values_of(const std::string& path, const std::string& name) const {
    const SafetensorsFile file(folder / path);
    const StoredTensor& tensor = file.tensors().at(name);
    std::vector<float> values(element_count(tensor.shape));
    decode_floats(FloatFormat::kF32, folder.read(path).substr(tensor.bytes.begin), values);
    return values;
  }

  const Words from{"train", "from.txtpb", "output=next"};
  const std::string unbiased = "model.router.bias_rate=0";
};

TEST_F(CommandPretrained, MasterWeightsSurviveShardsRanksAndBf16Exactly) {
  publish({}, {"--shard-gb", "1e-5"});
  ASSERT_TRUE(fs::exists(folder / "start/model.safetensors.index.json"));
  succeed(from + Words{"precision=BF16", unbiased, "parallel.expert=2"}, 3);
  succeed({"export", "next", "again", "--shard-gb", "1e-5"}, 2);
  for (const auto& entry : fs::directory_iterator(folder / "start")) {
    const std::string name = entry.path().filename();
    if (name == "config.json") continue;
    EXPECT_TRUE(folder.read("start/" + name) == folder.read("again/" + name)) << name;
  }
}

TEST_F(CommandPretrained, AMissingUnexpectedOrMisshapenTensorIsRefusedByName) {
  publish({unbiased});
  expect_refusal(from + Words{"model.layers=1"}, "has the tensor model.layers.1.");
  expect_refusal(from + Words{"model.experts.width=8"}, "experts.0.w1.weight is F32 [16, 24]");
  expect_refusal(from + Words{"model.tie_embeddings=true"}, "lm_head.weight differs");
  std::string weights = folder.read("start/model.safetensors");
  weights.replace(weights.find("experts.5.w2"), 12, "experts.5.w9");
  folder.write("start/model.safetensors", weights);
  expect_refusal(from, "no tensor model.layers.0.block_sparse_moe.experts.5.w2.weight", 2);
  fs::remove(folder / "start/model.safetensors");
  expect_refusal(from, "has neither model.safetensors");
  EXPECT_FALSE(fs::exists(folder / "next/config.txtpb"));
}

TEST_F(CommandPretrained, ASelectionBiasIsNeverDropped) {
  publish({unbiased, "model.attention.qk_norm=PER_HEAD"});
  const std::string reason = "qwen3_moe cannot hold model.router.selection_bias";
  EXPECT_THAT(succeed(from + Words{"model.router.bias_rate=0.01"}), HasSubstr(reason));
  expect_refusal({"export", "next", "out"}, reason);
  expect_refusal({"export", "next", "out", unbiased, "model.router.selection_bias=false"},
                 "router.selection_bias, which the model lacks");
  EXPECT_FALSE(fs::exists(folder / "out"));
}

TEST_F(CommandPretrained, AFailedExportLeavesTheFolderAsItWas) {
  train("huge", {"model.init_deviation=1e5", "train.steps=1"});
  expect_refusal({"export", "huge", "out", "--dtype", "fp16"}, "not finite in F16");
  EXPECT_FALSE(fs::exists(folder / "out"));
  expect_refusal({"export", "huge", "."}, "is not empty");
  EXPECT_TRUE(fs::exists(folder / "run.txtpb"));

  const std::string name = "huge/checkpoints/step-00000001/model.safetensors";
  std::string weights = folder.read(name);
  ++weights[weights.size() - 4];
  folder.write(name, weights);
  EXPECT_THAT(moiety({"export", "huge", "out"}).err, HasSubstr("checksum"));
  EXPECT_FALSE(fs::exists(folder / "out"));
}

TEST_F(CommandPretrained, ARunOutlivesItsPretrainedFolder) {
  publish({unbiased});
  folder.write("start/tokenizer.json", R"({"mine": true})");
  folder.write("start/chat_template.jinja", "{{ messages }}");
  succeed(from);
  fs::remove_all(folder / "start");
  succeed(from + Words{"train.steps=2"});
  fs::rename(folder / "next", folder / "moved");
  EXPECT_THAT(succeed({"eval", "moved"}), HasSubstr(R"("step":2)"));
  succeed({"generate", "moved", "--prompt-ids", "1,2", "--max-tokens", "2"});
  succeed({"export", "moved", "out"});
  EXPECT_EQ(folder.read("out/tokenizer.json"), R"({"mine": true})");
  EXPECT_EQ(folder.read("out/chat_template.jinja"), "{{ messages }}");
}

TEST_F(CommandPretrained, NewSharedExpertsLeaveTheDenseLoss) {
  publish({"model.experts.count=0"});
  const auto loss = [&](const Words& settings) {
    const Words eval{"eval", "start", "device=CPU", "data.validation.path=ids.npy"};
    return nlohmann::json::parse(succeed(eval + settings)).at("validation_loss").get<double>();
  };
  EXPECT_NEAR(
      loss({"model.experts.count=3", "model.experts.shared_width=9", "model.router.top_k=1"}),
      loss({}), 1e-6);
}

TEST_F(CommandPretrained, UpcyclingNoiseHasItsSizeAndIgnoresTheLayout) {
  publish({"model.experts.count=0"});
  const Words noisy = from + Words{"model.experts.count=5", "model.upcycle_noise=0.1"};
  succeed(noisy);
  succeed({"export", "next", "one"});
  succeed(noisy + Words{"output=spread", "parallel.expert=2", "precision=BF16"}, 3);
  succeed({"export", "spread", "three"});
  EXPECT_TRUE(folder.read("one/model.safetensors") == folder.read("three/model.safetensors"));

  const auto expert = [&](int index) {
    return values_of("one/model.safetensors",
                     concat("model.layers.1.block_sparse_moe.experts.", index, ".w3.weight"));
  };
  const auto dense = values_of("start/model.safetensors", "model.layers.1.mlp.up_proj.weight");
  const auto distance = [](const std::vector<float>& a, const std::vector<float>& b) {
    double squares = 0;
    for (size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
    return std::sqrt(squares);
  };
  const double norm = distance(dense, std::vector<float>(dense.size()));
  EXPECT_NEAR(distance(expert(0), dense) / norm, 0.1, 0.01);
  EXPECT_NEAR(distance(expert(0), expert(4)) / norm, 0.1 * std::sqrt(2), 0.014);
}

}  // namespace
}  // namespace moiety::test
