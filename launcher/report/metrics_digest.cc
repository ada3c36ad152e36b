#include "launcher/report/run_digest.h"

#include "launcher/report/expert_load.h"

namespace moiety {
namespace {

class MetricsDigest {
 public:
  // False if the line is damaged.
  bool add(const LogReader::Line& line) {
    const auto figures = nlohmann::json::parse(take_expert_load(line.text, load_), nullptr, false);
    if (!figures.is_object()) return false;
    if (first_step_ < 0) first_step_ = line.step;
    last_step_ = line.step;
    for (const auto& [key, value] : figures.get_ref<const nlohmann::json::object_t&>()) {
      if (value.is_number() && key != "step") series_.add(key, line.step, value.get<double>());
    }
    add_times(figures);
    if (load_.layers > 0) add_load();
    return true;
  }

  PageData to_page() const {
    return {{"firstStep", first_step_},
            {"lastStep", last_step_},
            {"series", series_.to_page()},
            {"derived", derived_.to_page()},
            {"load", expert_load_to_page(columns_.parts())}};
  }

 private:
  void add_times(const nlohmann::json& figures) {
    const auto figure = [&](const char* key) {
      const auto found = figures.find(key);
      return found != figures.end() && found->is_number() ? found->get<double>() : 0;
    };
    const double step_s = figure("step_s");
    if (step_s <= 0) return;
    derived_.add("total_s", last_step_, seconds_ += step_s);
    derived_.add("total_tokens", last_step_, tokens_ += step_s * figure("tokens_per_s"));
    derived_.add("total_exposed_s", last_step_, exposed_s_ += figure("exposed_comm_s"));
    derived_.add("exposed_share", last_step_, figure("exposed_comm_s") / step_s);
  }

  void add_load() {
    load_.last_step = last_step_;
    derived_.add("load_spread", last_step_, load_.spread());
    derived_.add("idle_experts", last_step_, static_cast<double>(load_.idle_experts()));
    const ExpertLoad& first = columns_.parts().empty() ? load_ : columns_.parts().front();
    if (first.layers == load_.layers && first.rows.size() == load_.rows.size()) columns_.add(load_);
  }

  SeriesSet series_, derived_;
  ExpertLoad load_;
  Thinned<ExpertLoad> columns_{256};
  int64_t first_step_ = -1;
  int64_t last_step_ = -1;
  double seconds_ = 0;
  double tokens_ = 0;
  double exposed_s_ = 0;
};

}  // namespace

PageData digest_metrics(LogReader& log) {
  MetricsDigest digest;
  while (const std::optional<LogReader::Line> line = log.next()) {
    if (!digest.add(*line)) log.leave_out();
  }
  return digest.to_page();
}

}  // namespace moiety
