// What the schema says about every field, applied to a whole message.
#pragma once

#include <string>
#include <vector>

#include "google/protobuf/message.h"

namespace moiety {

struct Setting {
  std::string path;  // as an override would name it
  const google::protobuf::FieldDescriptor* field;
  std::string text;
};

// Every value that is set, at any depth.
std::vector<Setting> settings_in(const google::protobuf::Message& message);

// Refuses a number outside the range that the schema gives it (see model/config/limits.proto).
void check_limits(const google::protobuf::Message& message);

// Writes out every default, so that a stored configuration keeps its meaning if one changes.
void fill_defaults(google::protobuf::Message& message);

}  // namespace moiety
