// What launches declare against what their kernels do, and the plan against the CUDA path.
#include <gmock/gmock.h>

#include "absl/strings/str_split.h"
#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using nlohmann::json;

class Declarations : public JobTest {
 protected:
  Outcome on_stand_in(const Words& words, const Words& environment) const {
    Words command = moiety_on(0);
    command.back() += "-standin";
    const Outcome outcome = Process(command + words + Words{"device=CUDA"}, folder,
                                    environment + Words{"STANDIN_SELF_TEST=0"})
                                .wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }

  // Small kernels, whose weights and indices are much of their traffic, count only in the sum.
  void expect_what_kernels_do(const std::string& settings) const {
    const Words small = absl::StrSplit(
        "train data.train.path=train.txt output=run train.steps=1 train.global_batch=1 "
        "data.sequence_length=128 model.layers=1 model.width=64 model.vocabulary=264 "
        "model.attention.heads=8 model.attention.head_size=32 model.experts.count=4 "
        "model.experts.width=32 model.router.top_k=2 " +
            settings,
        ' ');
    const std::string said = on_stand_in(small, {"STANDIN_TRAFFIC=1", "STANDIN_CAPABILITY=90"}).err;
    json kernels = json::parse(said.substr(said.rfind("stand-in: ") + strlen("stand-in: ")));
    for (const char* outside_steps : {"", "Initialize", "Quantize"}) kernels.erase(outside_steps);
    double declared = 0;
    double counted = 0;
    for (const json& kernel : kernels) {
      declared += kernel["declared"]["bytes"].get<double>();
      counted += kernel["counted"]["bytes"].get<double>();
    }
    EXPECT_NEAR(declared / counted, 1, 0.05);
    for (const auto& [name, kernel] : kernels.items()) {
      const double bytes = kernel["counted"]["bytes"];
      EXPECT_NEAR(kernel["declared"]["bytes"], bytes, 0.15 * bytes + 0.003 * counted) << name;
      if (name.starts_with("fused attention")) continue;
      EXPECT_EQ(kernel["declared"]["flops"], kernel["counted"]["flops"]) << name;
    }
  }

  void expect_planned_launches(const std::string& workload, const std::string& settings,
                               const std::string& hardware = "h100") const {
    const Words run = absl::StrSplit(
        concat("model.hf_config=" MOIETY_SOURCE_DIR "/tools/bench/workloads/gpu-", workload,
               ".json model.layers=2 data.sequence_length=1024 train.micro_batch=2 ", settings),
        ' ');
    const json planned = json::parse(
        moiety(Words{"plan", "--json", "--hardware=" + hardware} + run).out)["configured"];
    const Words card{"STANDIN_DRY=1", "STANDIN_MEMORY_GIB=79.2",
                     hardware == "h100" ? "STANDIN_CAPABILITY=90" : "STANDIN_CAPABILITY=80"};
    const json step =
        json::parse(on_stand_in(Words{"bench", "step", "--json", "--repeats=1"} + run, card).out);
    EXPECT_EQ(step["predicted_step_s"], planned["step_s"]);
    EXPECT_EQ(step["kernels"].size(), planned["kernels"].size());
    int64_t launches = 0;
    for (const json& kernel : step["kernels"]) {
      launches += kernel["launches"].get<int64_t>();
      // A plan takes a first step, which also uploads RoPE's table.
      if (kernel["name"] == "forward") continue;
      for (const char* key : {"calls", "launches", "flops", "bytes"}) {
        const double found = kernel[key];
        EXPECT_NEAR(kernel["predicted"][key], found, 1e-9 * found) << kernel["name"] << key;
      }
    }
    EXPECT_EQ(launches, step["launches"]);
  }
};

TEST_F(Declarations, AreWhatKernelsDo) {
  expect_what_kernels_do("model.attention.qk_norm=PER_HEAD loss.balance=0.01");
}

TEST_F(Declarations, AreWhatKernelsDoWithMuonSinksAndBiases) {
  expect_what_kernels_do(
      "optimizer.kind=MUON optimizer.qk_clip=100 model.attention.qk_norm=NONE "
      "model.attention.sinks=true model.experts.bias=true model.experts.shared_width=32");
}

TEST_F(Declarations, AreWhatKernelsDoWithAdapters) {
  expect_what_kernels_do("lora.rank=8 lora.quantization=NF4");
}

TEST_F(Declarations, ArePlannedForEachLaunch) {
  expect_planned_launches("olmoe", "train.global_batch=9");
  expect_planned_launches("qwen3", "train.global_batch=3 lora.rank=16 memory.recompute=BLOCKS");
  expect_planned_launches("deepseek",
                          "train.global_batch=2 optimizer.kind=MUON optimizer.qk_clip=9");
  expect_planned_launches("qwen3.5", "train.global_batch=2");
  expect_planned_launches("gpt-oss", "train.global_batch=2 memory.recompute=EXPERTS", "a100");
}

}  // namespace
}  // namespace moiety::test
