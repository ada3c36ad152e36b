#include "launcher/metrics/step_report.h"

#include <nlohmann/json.hpp>

namespace moiety {

std::string to_json_line(const StepReport& report) {
  nlohmann::ordered_json line{{"step", report.step}, {"loss", report.loss}};
  for (const auto& [key, value] : report.terms) line[key] = value;
  for (const auto& [key, value] : report.extras) line[key] = value;
  line["grad_norm"] = report.grad_norm;
  line["learning_rate"] = report.learning_rate;
  line["rank_load"] = report.rank_load;
  line["dropped"] = report.dropped;
  line["step_s"] = report.step_s;
  line["tokens_per_s"] = report.tokens_per_s();
  line["comm_s"] = report.communication.total_s;
  line["exposed_comm_s"] = report.communication.exposed_s;
  line["expert_tokens"] = report.expert_tokens;
  return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string with_evaluation(const std::string& line, const StepReport& evaluated) {
  if (!evaluated.validation_loss) return line;
  const auto before = nlohmann::ordered_json::parse(line);
  // First, where a person who looks at the file sees them.
  nlohmann::ordered_json after{{"step", before["step"]},
                               {"loss", before["loss"]},
                               {"validation_loss", *evaluated.validation_loss}};
  for (const auto& [key, value] : evaluated.extras) {
    if (!before.contains(key)) after[key] = value;
  }
  after.update(before);
  // A source is named after its file, whose name need not be UTF-8.
  return after.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace moiety
