// What TensorBoard shows of a line of metrics.jsonl.
#pragma once

#include <string>

#include "launcher/config/event.pb.h"

namespace moiety {

// Each number under a tag whose first part is its group, with NaN for null. `expert_tokens` becomes
// the least and most load of each layer, and the number of idle experts.
tensorboard::Event::Summary summary_of_metrics(const std::string& json_line);

tensorboard::Event::Summary summary_of_text(const std::string& tag, const std::string& text);

}  // namespace moiety
