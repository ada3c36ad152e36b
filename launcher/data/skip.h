// Rows whose media cannot be used. Most are found only when they are drawn.
#pragma once

#include <functional>

#include "launcher/config/media.pb.h"
#include "runtime/base/error.h"

namespace moiety {

// Its message is the cause. It leaves out the row's name, which is slow to find.
class UnusableRow : public InputError {
 public:
  using InputError::InputError;
};

struct Skip {
  int64_t number;  // of the sample
  std::string cause;
};

// Refuses if `skipped` is too many of `rows`. `describe` gives one such row and its cause.
void check_skipped_share(int64_t skipped, int64_t rows, const config::Media& settings,
                         const std::function<std::string()>& describe);

}  // namespace moiety
