#include "launcher/config/schema.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/text_format.h"
#include "model/config/limits.pb.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

// `index` is -1 for a field that is not repeated.
std::string value_text(const Message& message, const FieldDescriptor& field, int index) {
  std::string text;
  TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  printer.PrintFieldValueToString(message, &field, index, &text);
  return text;
}

void check_value(const std::string& path, const FieldDescriptor& field, const std::string& text) {
  double value = 0;
  if (!absl::SimpleAtod(text, &value)) return;
  if (!std::isfinite(value)) refuse(path, " must be a finite number, not ", text);
  const auto check = [&](const auto& limit, const char* relation, auto holds) {
    if (!field.options().HasExtension(limit)) return;
    const double bound = field.options().GetExtension(limit);
    if (!holds(value, bound)) {
      refuse(path, " must be ", relation, absl::StrFormat(" %.10g", bound), ", not ", text);
    }
  };
  check(config::min, "at least", std::greater_equal<>());
  check(config::max, "at most", std::less_equal<>());
  check(config::above, "above", std::greater<>());
  check(config::below, "below", std::less<>());
}

void add_settings(const Message& message, const std::string& prefix, std::vector<Setting>& all) {
  const auto* reflection = message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool repeated = field->is_repeated();
    for (int i = 0; i < (repeated ? reflection->FieldSize(message, field) : 1); ++i) {
      const std::string path = concat(prefix, field->name(), repeated ? concat("[", i, "]") : "");
      if (field->message_type() == nullptr) {
        all.push_back({path, field, value_text(message, *field, repeated ? i : -1)});
      } else {
        add_settings(repeated ? reflection->GetRepeatedMessage(message, field, i)
                              : reflection->GetMessage(message, field),
                     path + ".", all);
      }
    }
  }
}

}  // namespace

std::vector<Setting> settings_in(const Message& message) {
  std::vector<Setting> all;
  add_settings(message, "", all);
  return all;
}

void check_limits(const Message& message) {
  for (const Setting& each : settings_in(message)) check_value(each.path, *each.field, each.text);
}

void fill_defaults(Message& message) {
  const auto* reflection = message.GetReflection();
  for (int number = 0; number < message.GetDescriptor()->field_count(); ++number) {
    const FieldDescriptor* field = message.GetDescriptor()->field(number);
    if (field->message_type() != nullptr && field->is_repeated()) {
      for (int i = 0; i < reflection->FieldSize(message, field); ++i) {
        fill_defaults(*reflection->MutableRepeatedMessage(&message, field, i));
      }
    } else if (field->message_type() != nullptr) {
      fill_defaults(*reflection->MutableMessage(&message, field));
    } else if (field->has_default_value()) {
      require(
          TextFormat::ParseFieldValueFromString(value_text(message, *field, -1), field, &message),
          "the default of ", field->name(), " does not read back");
    }
  }
}

}  // namespace moiety
