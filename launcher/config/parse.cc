#include "launcher/config/parse.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/json_util.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

struct FirstError final : google::protobuf::io::ErrorCollector {
  void keep(int line, const auto& message) {
    if (text.empty()) text = concat("line ", line + 1, ": ", message);
  }
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int /*column*/, absl::string_view what) override { keep(line, what); }
#else
  void AddError(int line, int /*column*/, const std::string& what) override { keep(line, what); }
#endif

  std::string text;
};

// The names of a message's fields, or of an enum's values.
std::string names(int count, const auto& entry) {
  std::vector<std::string> all;
  all.reserve(count);
  for (int i = 0; i < count; ++i) all.emplace_back(entry(i)->name());
  return absl::StrJoin(all, ", ");
}

std::string expected_by(const FieldDescriptor& field) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_ENUM:
      return "one of " + names(field.enum_type()->value_count(),
                               [&](int i) { return field.enum_type()->value(i); });
    case FieldDescriptor::CPPTYPE_BOOL:
      return "true or false";
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return "a number";
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return "one of its fields to be named";
    default:
      return "a whole number in its range";
  }
}

// A shell leaves the tilde of data.train.path=~/a.txt alone, and in a file nothing expands it.
// Taken as it is, output: "~/runs" would make a folder called "~".
void expand_home(Message& message) {
  const char* home = std::getenv("HOME");
  const auto* reflection = message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  if (home != nullptr) reflection->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() != nullptr && field->is_repeated()) {
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        expand_home(*reflection->MutableRepeatedMessage(&message, field, i));
      }
    } else if (field->message_type() != nullptr) {
      expand_home(*reflection->MutableMessage(&message, field));
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING && !field->is_repeated()) {
      const std::string text = reflection->GetString(message, field);
      if (text.starts_with("~/")) reflection->SetString(&message, field, home + text.substr(1));
    }
  }
}

bool names_model_type(const std::string& text) {
  return nlohmann::json::parse(text, nullptr, false).contains("model_type");
}

void parse_json(const std::string& name, const std::string& text, Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.case_insensitive_enum_parsing = true;  // as in overrides
  const auto status = google::protobuf::util::JsonStringToMessage(text, &message, options);
  if (status.ok()) return;
  try {
    std::ignore = nlohmann::json::parse(text);  // unlike protobuf, it says in which line
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    refuse(name, " is not JSON:", what.substr(what.find(']') + 1));
  }
  if (names_model_type(text)) {
    refuse(name, " describes a Hugging Face model, not a run. Give it as model.hf_config=", name);
  }
  refuse(name, ": ", status.message());
}

void parse_text(const std::string& name, const std::string& text, Message& message) {
  FirstError error;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(text, &message)) return;
  if (absl::StrContains(error.text, "non ascii")) error.text += " Are its quotes and spaces plain?";
  refuse(name, ", ", error.text,
         name.ends_with(".txtpb")
             ? ""
             : " (Settings are in protobuf's text format, or JSON if the name ends in .json.)");
}

class Override {
 public:
  explicit Override(const std::string& assignment) {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos) refuse("expected key=value, not \"", assignment, "\"");
    key_ = assignment.substr(0, equals);
    value_ = assignment.substr(equals + 1);
    parts_ = absl::StrSplit(key_, absl::ByAnyChar(".[]"), absl::SkipEmpty());
  }

  void apply_to(Message& message) {
    const FieldDescriptor& field = next_field(message);
    const std::optional<int> index = next_index(message, field);
    if (next_ == parts_.size()) {
      assign(message, field, index);
      return;
    }
    if (field.message_type() == nullptr) refuse(key_, ": ", field.name(), " has no fields");
    const auto* reflection = message.GetReflection();
    if (!field.is_repeated()) {
      apply_to(*reflection->MutableMessage(&message, &field));
    } else if (index.value_or(0) == reflection->FieldSize(message, &field)) {
      apply_to(*reflection->AddMessage(&message, &field));
    } else {
      apply_to(*reflection->MutableRepeatedMessage(&message, &field, index.value_or(0)));
    }
  }

 private:
  const FieldDescriptor& next_field(const Message& message) {
    const auto* type = message.GetDescriptor();
    const std::string name = next_ < parts_.size() ? parts_[next_++] : "";
    const FieldDescriptor* field = type->FindFieldByName(name);
    if (field == nullptr) {
      refuse(key_, ": there is no field \"", name, "\". The fields here are ",
             names(type->field_count(), [&](int i) { return type->field(i); }));
    }
    return *field;
  }

  std::optional<int> next_index(const Message& message, const FieldDescriptor& field) {
    int index = 0;
    if (!field.is_repeated() || next_ == parts_.size() ||
        !absl::SimpleAtoi(parts_[next_], &index)) {
      return std::nullopt;
    }
    ++next_;
    const int size = message.GetReflection()->FieldSize(message, &field);
    if (index < 0 || index > size) {
      refuse(key_, ": ", field.name(), " has ", size, " entries, so the index can be 0 to ", size);
    }
    return index;
  }

  void assign(Message& message, const FieldDescriptor& field, std::optional<int> index) const {
    const auto* reflection = message.GetReflection();
    const bool whole_list = field.is_repeated() && !index && value_.starts_with('[');
    const int position = index.value_or(0);
    const int size = field.is_repeated() ? reflection->FieldSize(message, &field) : 0;
    if (whole_list) reflection->ClearField(&message, &field);
    if (!merge_value(message, field)) {
      refuse(key_, " needs ", expected_by(field), ", not \"", value_, "\"");
    }
    if (whole_list || position == size) return;
    // The value was appended, and is meant to replace an entry.
    reflection->SwapElements(&message, &field, position, size);
    reflection->RemoveLast(&message, &field);
  }

  bool merge_value(Message& message, const FieldDescriptor& field) const {
    if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      const auto* reflection = message.GetReflection();
      if (field.is_repeated()) {
        reflection->AddString(&message, &field, value_);
      } else {
        reflection->SetString(&message, &field, value_);
      }
      return true;
    }
    FirstError ignored;
    TextFormat::Parser parser;
    parser.RecordErrorsTo(&ignored);
    if (field.is_repeated() && value_.starts_with('[')) {
      return parser.MergeFromString(concat(field.name(), ": ", value_), &message);
    }
    const bool is_enum = field.enum_type() != nullptr;
    return field.message_type() == nullptr &&
           parser.ParseFieldValueFromString(is_enum ? absl::AsciiStrToUpper(value_) : value_,
                                            &field, &message);
  }

  std::string key_;
  std::string value_;
  std::vector<std::string> parts_;
  size_t next_ = 0;
};

}  // namespace

void parse_file(const std::filesystem::path& path, Message& message) {
  // Protobuf ends a comment only at LF, so with CR line ends one would hide the rest of the file.
  const std::string text =
      absl::StrReplaceAll(read_small_file(path), {{"\r\n", "\n"}, {"\r", "\n"}});
  const bool is_json = absl::AsciiStrToLower(path.extension().string()) == ".json";
  (is_json ? parse_json : parse_text)(path.string(), text, message);
  expand_home(message);
}

bool is_hf_config(const std::filesystem::path& path) {
  std::error_code unknown;  // a pipe could not be read again
  return std::filesystem::is_regular_file(path, unknown) && names_model_type(read_small_file(path));
}

void apply_override(const std::string& assignment, Message& message) {
  Override(assignment).apply_to(message);
  expand_home(message);
}

bool is_override(const std::string& word) {
  const size_t key_end = word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.[]");
  std::error_code unknown;
  return key_end != std::string::npos && word[key_end] == '=' &&
         !std::filesystem::exists(word, unknown);
}

std::string to_text(const Message& message) {
  TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  require(printer.PrintToString(message, &text), "a message could not be printed");
  return text;
}

}  // namespace moiety
