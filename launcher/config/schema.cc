#include "launcher/config/schema.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/text_format.h"
#include "model/limits.pb.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::TextFormat;

// `index` is -1 for a field that is not repeated.
std::string value_text(const Message& message, const FieldDescriptor& field, int index) {
  std::string text;
  TextFormat::PrintFieldValueToString(message, &field, index, &text);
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

void check_fields(const Message& message, const std::string& prefix) {
  const auto* reflection = message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection->ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool repeated = field->is_repeated();
    for (int i = 0; i < (repeated ? reflection->FieldSize(message, field) : 1); ++i) {
      const std::string path = concat(prefix, field->name(), repeated ? concat("[", i, "]") : "");
      if (field->message_type() == nullptr) {
        check_value(path, *field, value_text(message, *field, repeated ? i : -1));
      } else {
        check_fields(repeated ? reflection->GetRepeatedMessage(message, field, i)
                              : reflection->GetMessage(message, field),
                     path + ".");
      }
    }
  }
}

}  // namespace

void check_limits(const Message& message) { check_fields(message, ""); }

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
      TextFormat::ParseFieldValueFromString(value_text(message, *field, -1), field, &message);
    }
  }
}

}  // namespace moiety
