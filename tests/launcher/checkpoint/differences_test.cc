#include "launcher/checkpoint/differences.h"

#include <gtest/gtest.h>

#include <set>

#include "google/protobuf/text_format.h"
#include "runtime/base/error.h"

namespace moiety::test {
namespace {

using google::protobuf::FieldDescriptor;
using FieldPath = std::vector<const FieldDescriptor*>;

// The settings, and whole sections, that may differ from a checkpoint's when a job resumes.
std::set<std::string> free_on_resume() {
  std::set<std::string> names;
  const auto add = [&](const std::string& prefix, std::initializer_list<const char*> fields) {
    for (const char* field : fields) names.insert(prefix + field);
  };
  add("", {"output", "device", "precision", "train", "optimizer", "loss", "parallel", "checkpoint",
           "memory", "diagnostics", "profile", "gpu"});
  add("model.",
      {"hf_config", "family", "pretrained", "pretrained_config", "tokenizer", "init_deviation",
       "upcycle_noise", "dropout", "stop_tokens", "start_token", "padding_token", "context_length",
       "router.bias_rate", "router.budget", "router.capacity_factor",
       "heads.contrastive_temperature", "cross_attention.initial_gate"});
  for (const char* encoder : {"model.image.encoder.", "model.audio.encoder."}) {
    add(encoder, {"pretrained", "dropout", "zero_last_layer"});
  }
  add("data.", {"validation", "date", "augment.text.synonyms", "augment.image.keep_actions"});
  add("lora.", {"adapter", "quantization", "unquantized", "base_is_bf16"});
  add("data.train.", {"path", "name", "type", "text_field", "prompt_field"});
  add("data.media.", {"cut_long_clips", "max_file_mib", "max_megapixels", "cache_mib",
                      "feature_cache_mib", "threads", "max_skipped_share"});
  return names;
}

// Every setting below `message`, by its dotted name.
void list_fields(const google::protobuf::Descriptor& message, const std::string& prefix,
                 const FieldPath& above, std::map<std::string, FieldPath>& all) {
  for (int index = 0; index < message.field_count(); ++index) {
    const FieldDescriptor* field = message.field(index);
    FieldPath path = above;
    path.push_back(field);
    if (field->message_type() == nullptr) {
      all[concat(prefix, field->name())] = path;
    } else {
      list_fields(*field->message_type(), concat(prefix, field->name(), "."), path, all);
    }
  }
}

// The message that has the path's last field. Of a list it takes the first, and adds one if needed.
google::protobuf::Message& holder_of(const FieldPath& path, config::Run& run) {
  google::protobuf::Message* message = &run;
  for (size_t depth = 0; depth + 1 < path.size(); ++depth) {
    const auto& reflection = *message->GetReflection();
    const FieldDescriptor* field = path[depth];
    if (!field->is_repeated()) {
      message = reflection.MutableMessage(message, field);
      continue;
    }
    if (reflection.FieldSize(*message, field) == 0) reflection.AddMessage(message, field);
    message = reflection.MutableRepeatedMessage(message, field, 0);
  }
  return *message;
}

std::string another_value(const google::protobuf::Message& holder, const FieldDescriptor& field) {
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) return "'another'";
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    return holder.GetReflection()->GetBool(holder, &field) ? "false" : "true";
  }
  if (const auto* choices = field.enum_type()) {
    return concat(choices->value(choices->value(0) == field.default_value_enum() ? 1 : 0)->name());
  }
  return "12345";
}

TEST(ResumeDifferences, EverySettingStopsAResumeUnlessItIsListedAsFree) {
  checkpoint::Manifest base;
  // A source's weight counts only beside another source, and its end token only if it isolates.
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
      "run { data { train {} train {} isolate_documents: true } lora { rank: 1 } }", &base));
  std::map<std::string, FieldPath> fields;
  list_fields(*config::Run::descriptor(), "", {}, fields);

  const std::set<std::string> listed = free_on_resume();
  std::set<std::string> met;
  for (const auto& [name, path] : fields) {
    checkpoint::Manifest stored = base;
    holder_of(path, *stored.mutable_run());
    checkpoint::Manifest wanted = stored;
    google::protobuf::Message& holder = holder_of(path, *wanted.mutable_run());
    ASSERT_TRUE(google::protobuf::TextFormat::ParseFieldValueFromString(
        another_value(holder, *path.back()), path.back(), &holder));

    bool is_free = false;
    for (const std::string& entry : listed) {
      if (!(name + ".").starts_with(entry + ".")) continue;
      is_free = true;
      met.insert(entry);
    }
    const std::string lines =
        architecture_differences(stored, wanted) + data_differences(stored, wanted);
    EXPECT_EQ(lines.empty(), is_free) << name << lines;
  }
  EXPECT_EQ(met, listed);
}

}  // namespace
}  // namespace moiety::test
