#include "model/hf/export_choice.h"

#include <set>

#include "model/hf/config.h"
#include "tests/support/program.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using ExportCases = std::vector<std::pair<Words, std::string>>;
using testing::HasSubstr;

constexpr const char* kUnbiased = "model.router.bias_rate=0";
constexpr const char* kSigmoid = "model.router.scoring=SIGMOID";
constexpr const char* kPerHead = "model.attention.qk_norm=PER_HEAD";
constexpr const char* kAllHeads = "model.attention.qk_norm=ALL_HEADS";
constexpr const char* kPlainGates = "model.router.renormalize=false";

// Its heads divide its width, and each has keys of its own.
config::Model square_model(const Words& settings) {
  return small_run(Words{"model.width=24", "model.attention.heads=4", "model.attention.kv_heads=4",
                         "model.experts.width=8"} +
                   settings)
      .model();
}

TEST(HfExport, ChoosesAFamilyWhosePublishedSettingsMatch) {
  for (const auto& [settings, family] : ExportCases{
           {{}, "ernie4_5_moe"},
           {{"model.experts.shared_width=16"}, "ernie4_5_moe"},
           {{kSigmoid, kAllHeads}, "minimax_m2"},
           {{kUnbiased}, "mixtral"},
           {{kUnbiased, kPerHead}, "qwen3_moe"},
           {{kUnbiased, "model.attention.head_size=16", "model.attention.scale=0.25"}, "mixtral"},
           {{kUnbiased, "model.embedding_scale=12"}, "granitemoe"},
           {{kUnbiased, "model.residual_scale=0.2"}, "granitemoe"},
           {{kUnbiased, "model.attention.scale=0.1"}, "granitemoe"},
           {{kUnbiased, "model.logit_divisor=6"}, "granitemoe"},
           {{kUnbiased, kAllHeads, kPlainGates}, "olmoe"},
           {{kUnbiased, kPlainGates, "model.attention.qkv_bias=true",
             "model.experts.shared_width=5", "model.experts.shared_gate=true"},
            "qwen2_moe"},
           {{"model.experts.count=0"}, "llama"},
           {{"model.dense.layers=[1,0]", "model.attention.qkv_bias=true"}, "qwen2"}}) {
    const ExportChoice choice = choose_export_family(square_model(settings));
    ASSERT_TRUE(choice.needs_no_option()) << choice.explanation;
    EXPECT_EQ(choice.family->name, family);
  }
}

TEST(HfExport, NamesWhatOnlyTransformersHonours) {
  for (const auto& [settings, named] : ExportCases{
           {{kUnbiased, kAllHeads}, "olmoe rightly with model.router.renormalize=true"},
           {{kUnbiased, kAllHeads, kPlainGates, "model.norm_epsilon=0.001"}, "norm_epsilon=0.001"},
           {{kUnbiased, kPerHead, kPlainGates}, "qwen3_moe rightly with model.router.renormalize"},
           {{kUnbiased, kPerHead, "model.attention.qkv_bias=true",
             "model.attention.output_bias=true"},
            "model.attention.output_bias=true"},
           {{kUnbiased, kPerHead, "model.dense.layers=0"}, "model.dense.layers"},
           {{kUnbiased, "model.attention.window=3"}, "mixtral rightly with model.attention.window"},
           {{kUnbiased, "model.attention.qkv_bias=true"}, "qwen2_moe rightly with"},
           {{"model.router.top_k=1"}, "ernie4_5_moe rightly with model.router.renormalize=false"},
           {{"model.experts.shared_width=8", "model.dense.layers=0"}, "shared_width=8"},
           {{kSigmoid}, "glm4_moe rightly with RoPE over other than half"}}) {
    const ExportChoice choice = choose_export_family(square_model(settings));
    EXPECT_TRUE(choice.transformers_only) << named;
    EXPECT_THAT(choice.explanation, HasSubstr(named));
  }
}

TEST(HfExport, NamesWhatNoFamilyHolds) {
  for (const auto& [settings, named] :
       ExportCases{{{"model.router.capacity_factor=1.5"}, "model.router.capacity_factor=1.5"},
                   {{kPerHead}, "qwen3_moe cannot hold model.router.selection_bias"},
                   {{"model.logit_divisor=6"}, "ernie4_5_moe cannot hold model.logit_divisor=6"},
                   {{"model.experts.count=0", "model.attention.scale=0.1"},
                    "can hold model.attention.scale=0.1"},
                   {{"model.attention.window=3"}, "model.attention.window=3"},
                   {{"model.experts.shared_width=12"}, "model.experts.shared_width=12"},
                   {{"model.layers=5", "model.dense.layers=[2]"}, "model.dense.layers"},
                   {{kUnbiased, kAllHeads, "model.attention.head_size=10"},
                    "olmoe cannot hold model.attention.head_size=10"}}) {
    const ExportChoice choice = choose_export_family(square_model(settings));
    EXPECT_EQ(choice.family, nullptr);
    EXPECT_THAT(choice.explanation, HasSubstr(named));
  }
}

TEST(HfExport, TheConverterMustReadTheTokenizer) {
  const config::Model model = square_model({});
  EXPECT_TRUE(choose_export_family(model, TokenizerKind::kSentencePiece).needs_no_option());
  EXPECT_TRUE(choose_export_family(model, TokenizerKind::kByteLevel).transformers_only);
}

TEST(HfExport, APretrainedArchitectureGoesBackAsItCameUnlessItChanged) {
  config::Model model = square_model({kUnbiased, kAllHeads, "model.tie_embeddings=true"});
  model.set_family("olmoe");
  model.set_pretrained_config(write_hf_config(model, *find_hf_family("olmoe")));
  const ExportChoice choice = choose_export_family(model);
  EXPECT_TRUE(choice.needs_no_option());
  EXPECT_FALSE(choice.unties);
  EXPECT_THAT(choice.explanation, HasSubstr("model.router.renormalize=true"));
  model.mutable_router()->set_top_k(model.router().top_k() + 1);
  EXPECT_TRUE(choose_export_family(model).transformers_only);
}

TEST(HfExport, LargeVocabulariesGetDefaultsThatExportWithTheirBias) {
  const config::Model model = square_model({"model.vocabulary=50257"});
  EXPECT_EQ(model.router().bias_rate(), 0.001);
  EXPECT_TRUE(choose_export_family(model, TokenizerKind::kByteLevel).needs_no_option());
  for (const char* setting : {kUnbiased, "model.router.scoring=SOFTMAX", "model.vocabulary=32000",
                              "model.experts.shared_width=8"}) {
    const config::Model plain = square_model({"model.vocabulary=50257", setting});
    EXPECT_EQ(plain.router().scoring(), config::Router::SOFTMAX) << setting;
    EXPECT_EQ(plain.attention().qk_norm(), config::Attention::NONE) << setting;
  }
}

// Gives a field of `message` another value.
void disturb(google::protobuf::Message& message, const google::protobuf::FieldDescriptor* field) {
  const auto* reflection = message.GetReflection();
  if (field->is_repeated()) {
    field->cpp_type() == field->CPPTYPE_INT32 ? reflection->AddInt32(&message, field, 0)
                                              : reflection->AddDouble(&message, field, 1);
  } else if (field->cpp_type() == field->CPPTYPE_INT32) {
    reflection->SetInt32(&message, field, reflection->GetInt32(message, field) + 2);
  } else if (field->cpp_type() == field->CPPTYPE_DOUBLE) {
    reflection->SetDouble(&message, field, reflection->GetDouble(message, field) + 1);
  } else if (field->cpp_type() == field->CPPTYPE_BOOL) {
    reflection->SetBool(&message, field, !reflection->GetBool(message, field));
  } else if (field->cpp_type() == field->CPPTYPE_ENUM) {
    reflection->SetEnumValue(&message, field, reflection->GetEnumValue(message, field) ^ 1);
  } else {
    reflection->SetString(&message, field, R"({"model_type": "llama"})");
  }
}

void each_disturbed(google::protobuf::Message& message, const std::string& prefix,
                    const std::function<void(const std::string&)>& visit) {
  const std::string before = message.SerializeAsString();
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const auto* field = message.GetDescriptor()->field(index);
    const std::string path = concat(prefix, field->name());
    if (field->message_type() != nullptr) {
      each_disturbed(*message.GetReflection()->MutableMessage(&message, field), path + ".", visit);
    } else {
      disturb(message, field);
      visit(path);
    }
    ASSERT_TRUE(message.ParseFromString(before));
  }
}

TEST(HfExport, EverySettingIsWrittenOrRefusedOrKnownToChangeNoOutput) {
  config::Model model = square_model({kUnbiased});
  const auto exported = [&] {
    const ExportChoice choice = choose_export_family(model);
    return choice.family == nullptr ? "" : write_hf_config(model, *choice.family);
  };
  const std::string plain = exported();
  std::set<std::string> ignored;
  each_disturbed(model, "", [&](const std::string& path) {
    // These are exported beside the decoder.
    for (const char* part : {"image.", "audio.", "cross_attention.", "heads."}) {
      if (path.starts_with(part) && path != "heads.language") return;
    }
    if (path.starts_with("recurrence.") && path != "recurrence.layers") return;
    if (exported() == plain) ignored.insert(path);
  });
  // The model has no window, dense layer, latent, indexer, identity experts or limit on groups.
  EXPECT_THAT(ignored, testing::UnorderedElementsAre(
                           "hf_config", "family", "pretrained", "pretrained_config", "tokenizer",
                           "upcycle_noise", "dropout", "router.bias_rate",
                           "attention.indexer.learns", "attention.full_layers", "dense.width",
                           "attention.indexer.head_size", "attention.indexer.heads",
                           "attention.indexer.shared_layers", "attention.latent.query_rank",
                           "attention.latent.value_size", "router.groups", "router.group_score",
                           "router.budget", "mtp.dense", "mtp.layers", "mtp.shares_norm"));
}

}  // namespace
}  // namespace moiety::test
