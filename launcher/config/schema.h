// What the schema says about every field, applied to a whole message.
#pragma once

#include "google/protobuf/message.h"

namespace moiety {

// Refuses a number outside the range that the schema gives it (see model/limits.proto).
void check_limits(const google::protobuf::Message& message);

// Writes out every default, so that a stored configuration keeps its meaning if one changes.
void fill_defaults(google::protobuf::Message& message);

}  // namespace moiety
