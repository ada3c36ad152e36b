// What `plan` accepts and advises, and the parts of a job's own plan that depend on its data.
#include <regex.h>

#include <array>

#include "runtime/io/file.h"
#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

class CommandPlan : public JobTest {
 protected:
  // The shape of Qwen3-235B-A22B.
  CommandPlan() {
    make_folder(folder / "qwen");
    folder.write("qwen/config.json", R"({
      "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 94,
      "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
      "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "norm_topk_prob": true})");
  }

  std::string text(const Words& words) const {
    const Outcome outcome = moiety(Words{"plan"} + words);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.out;
  }
  json plan(const Words& words) const { return json::parse(text(words + Words{"--json"})); }
  bool fits(const Words& words) const { return plan(words)["configured"]["fits"]; }

  static int number_in(const std::string& text, const char* pattern) {
    regex_t compiled;
    std::array<regmatch_t, 2> found{};
    regcomp(&compiled, pattern, REG_EXTENDED);
    const int missing = regexec(&compiled, text.c_str(), found.size(), found.data(), 0);
    regfree(&compiled);
    require(missing == 0, "no ", pattern, " in ", text);
    return std::stoi(text.substr(found[1].rm_so));
  }
};

TEST_F(CommandPlan, TakesAHuggingFaceModelARunOrNoFileAndHardwareInCapitals) {
  const json expected = plan({"model.hf_config=qwen/config.json", "--ranks=64", "--hardware=a100"});
  EXPECT_EQ(expected["parameters"], 235'093'634'560);
  for (const char* model : {"qwen/config.json", "qwen"}) {
    EXPECT_EQ(plan({model, "--ranks=64", "--hardware=A100"}), expected);
  }
  expect_one_error(moiety({"train", "qwen/config.json"}), 2, "model.hf_config=qwen/config.json");

  const Words tiny{"output=x", "data.train.path=train.txt", "model.width=16", "train.steps=1"};
  EXPECT_EQ(moiety(Words{"train"} + tiny).status, 0);
  EXPECT_EQ(plan({"x"}), plan(tiny));
  std::filesystem::copy(folder / "qwen/config.json", folder / "rate=1.json");
  EXPECT_EQ(plan({"rate=1.json"})["parameters"], expected["parameters"]);
}

TEST_F(CommandPlan, KernelsAddUpToTheStepAndToTheModelsFlops) {
  const Words olmoe{MOIETY_SOURCE_DIR "/tools/bench/workloads/gpu-olmoe.json",
                    "data.sequence_length=1024", "train.global_batch=16", "train.micro_batch=2"};
  const auto sum = [](const json& found, const char* key, const std::string& part = "") {
    double total = 0;
    for (const json& line : found["configured"]["kernels"]) {
      if (line["name"].get<std::string>().find(part) != std::string::npos)
        total += line[key].get<double>();
    }
    return total;
  };
  const json usual = plan(olmoe);
  constexpr double kTokens = 16 * 1024;
  EXPECT_NEAR(sum(usual, "seconds"), usual["configured"]["step_s"], 1e-9);
  EXPECT_NEAR(sum(usual, "flops") / kTokens / usual["flops_per_token"].get<double>(), 1, 0.02);
  EXPECT_EQ(sum(usual, "flops", "GEMM: head"), 6 * kTokens * 2048 * 50304);
  EXPECT_THAT(text(olmoe + Words{"--kernels"}), HasSubstr("GEMM: attention.qkv"));

  // The base has no weight gradients, and a second pass forward makes up for them.
  const Words lora = olmoe + Words{"lora.rank=16"};
  const double experts = sum(usual, "flops", "experts.");
  EXPECT_EQ(sum(plan(lora), "flops", "experts."), experts / 3 * 2);
  EXPECT_EQ(sum(plan(lora + Words{"memory.recompute=BLOCKS"}), "flops", "experts."), experts);
  const json packed = plan(olmoe + Words{"data.isolate_documents=true"});
  EXPECT_LT(sum(packed, "flops", "fused attention"), sum(usual, "flops", "fused attention") * 0.7);

  // 32 ranks cannot share 4 layers' matrices evenly, but they do share the experts'.
  const Words muon = olmoe + Words{"optimizer.kind=MUON"};
  const Words one_group{"--ranks=32", "parallel.pipeline=1", "parallel.context=1",
                        "parallel.expert=32", "parallel.shard_weights=false"};
  const json spread = plan(muon + one_group);
  EXPECT_NEAR(sum(plan(muon), "flops", "Muon") / sum(spread, "flops", "Muon"), 28, 4);
  EXPECT_GT(spread["configured"]["sent_bytes"]["between_hosts"],
            plan(olmoe + one_group)["configured"]["sent_bytes"]["between_hosts"]);
}

TEST_F(CommandPlan, AnEmptyHardwareFileIsNotAnH100) {
  folder.write("card.txtpb", "# to do\n");
  expect_one_error(moiety({"plan", "run.txtpb", "--hardware=card.txtpb"}), 2, "sets no field");
}

TEST_F(CommandPlan, AdvisesTheFewestHostsAndNoMemoryThatAHostLacks) {
  const Words model{"qwen", "data.sequence_length=4096", "train.global_batch=64"};
  const std::string said = text(model + Words{"--ranks=8"});
  EXPECT_THAT(said, ContainsRegex("A host would need 3[0-9.]+ GiB, and the job has 2000.0 GiB"));
  EXPECT_THAT(said, Not(HasSubstr("memory.host_budget_gib")));
  EXPECT_THAT(said, Not(HasSubstr("Speed")));
  const int ranks = number_in(said, "fit on ([0-9]+) ranks");
  EXPECT_TRUE(fits(model + Words{concat("--ranks=", ranks)}));
  EXPECT_FALSE(fits(model + Words{concat("--ranks=", ranks - 8)}));
  // A lone rank has its whole host, which those of a larger job must share.
  EXPECT_EQ(number_in(text(model), "fit on ([0-9]+) ranks"), ranks);
}

TEST_F(CommandPlan, SaysWhenOnlySeveralChangesHelpOrNone) {
  const Words plain{"qwen", "parallel.pipeline=1", "parallel.context=1",
                    "parallel.shard_weights=false"};
  const std::string said = text(plain + Words{"--ranks=8", "data.sequence_length=131072"});
  const int length = number_in(said, "ranks[a-z ]*, with data.sequence_length=([0-9]+)");
  EXPECT_TRUE(fits(plain + Words{concat("--ranks=", number_in(said, "fit on ([0-9]+) ranks")),
                                 concat("data.sequence_length=", length)}));
  EXPECT_THAT(text(plain + Words{"--ranks=8", "model.width=32768"}),
              HasSubstr("No number of ranks"));
}

TEST_F(CommandPlan, TakesAnotherLayoutOnlyIfThePlainOneDoesNotFitOrIsSlowAcrossHosts) {
  const Words model{"qwen", "--ranks=128", "train.global_batch=128"};
  const nlohmann::json roomy = plan({"qwen", "--ranks=8", "train.global_batch=128",
                                     "data.sequence_length=128", "--hardware=b200"})["configured"];
  EXPECT_EQ(roomy["pipeline"], 1);
  EXPECT_EQ(roomy["shard_weights"], false);
  const Words spread{MOIETY_SOURCE_DIR "/examples/olmoe-1b-7b.txtpb", "--ranks=128"};
  EXPECT_GT(plan(spread + Words{"parallel.expert=128", "parallel.pipeline=1", "parallel.context=1",
                                "parallel.shard_weights=false"})["configured"]["step_s"]
                .get<double>(),
            1.2 * plan(spread)["configured"]["step_s"].get<double>());
  const nlohmann::json tight = plan(model + Words{"data.sequence_length=65536"})["configured"];
  EXPECT_EQ(tight["fits"], true);
  EXPECT_EQ(tight["resident_share"], 1);
  EXPECT_GT(tight["context"].get<int>() * tight["pipeline"].get<int>(), 1);
  expect_one_error(moiety({"plan", "run.txtpb", "--ranks=6", "parallel.pipeline=4"}), 2,
                   "must divide the number of ranks, which is 6");
  expect_one_error(moiety({"plan", "run.txtpb", "--ranks=6", "parallel.pipeline=6"}), 2,
                   "the model has only 2 layers");
}

TEST_F(CommandPlan, NamesRanksThatTheBatchLeavesIdle) {
  const auto with_batch = [&](int batch) {
    return text({"qwen", "--ranks=64", concat("train.global_batch=", batch), "parallel.pipeline=1",
                 "parallel.context=1"});
  };
  EXPECT_THAT(with_batch(32),
              ContainsRegex("32 of the 64 ranks get no sequence.*"
                            "train.global_batch=64 would use them all.*--ranks 32"));
  EXPECT_THAT(with_batch(65), HasSubstr("63 of the 64 ranks get 1 of the sequences"));
  EXPECT_THAT(with_batch(128), Not(HasSubstr("of the 64 ranks")));
}

TEST_F(CommandPlan, ABatchWhoseSamplesCannotBeHeldIsRefused) {
  const Words absurd{"train", "run.txtpb", "output=run", "train.global_batch=16777216"};
  expect_one_error(moiety(absurd + Words{"data.sequence_length=100", "memory.host_budget_gib=8"}),
                   2, "of host memory.*with train.global_batch=[0-9]+");
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // which need all addresses
  const Words limited = Words{"prlimit", "--as=2000000000"} + moiety_on(0) + absurd;
  expect_one_error(Process(limited + Words{"train.global_batch=2000000"}, folder).wait(), 2,
                   "with train.global_batch=[0-9]+");
#endif
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
}

TEST_F(CommandPlan, ASequenceThatNoTacticFitsIsRefusedWithWhatHelps) {
  const Words tight{"model.width=128", "data.validation.path=train.txt", "train.steps=1",
                    "train.global_batch=1", "memory.budget_gib=0.012"};
  const Outcome refused = run("run", tight + Words{"data.sequence_length=3072"});
  expect_one_error(refused, 2, "memory.budget_gib unset, or with data.sequence_length=");
  const int length = number_in(refused.err, "data.sequence_length=([0-9]+)");
  EXPECT_EQ(run("run", tight + Words{concat("data.sequence_length=", length)}).status, 0);
}

TEST_F(CommandPlan, SeveralImagesInARowKeepWithinTheBudget) {
  folder.write("a.pgm", "P5 2 2 255\nabcd");
  const json row{{"prompt", "<image><image><image><image><image><image>"},
                 {"text", "a"},
                 {"images", Words(6, "a.pgm")}};
  folder.write("rows.jsonl", row.dump());
  for (const std::string fusion : {"QUERY", "GATED"}) {
    const Words settings{"data.train.path=rows.jsonl",   "data.validation.path=rows.jsonl",
                         "model.image.fusion=" + fusion, "model.image.connector.queries=2",
                         "train.global_batch=8",         "train.steps=1",
                         "memory.budget_gib=0.01"};
    const json six = plan(Words{"run.txtpb", "--images=6"} + settings)["configured"];
    EXPECT_LT(six["micro_batch"], plan(Words{"run.txtpb"} + settings)["configured"]["micro_batch"]);
    const Outcome outcome = run(fusion, settings);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.out, HasSubstr("micro-batches of " + six["micro_batch"].dump() + "\n"));
    EXPECT_LE(metrics(fusion).back()["peak_memory_bytes"], six["memory_bytes"]["total"]);
    EXPECT_EQ(moiety({"eval", fusion}).status, 0);
  }
}

}  // namespace
}  // namespace moiety::test
