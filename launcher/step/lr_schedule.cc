#include "launcher/step/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "launcher/config/recipe.h"

namespace moiety {

double learning_rate_at(const config::Optimizer& settings, int64_t step) {
  const double peak = settings.learning_rate();
  const auto now = static_cast<double>(step);
  const auto warm = static_cast<double>(settings.warmup_steps());
  if (now <= warm) return peak * now / warm;
  if (settings.schedule() == config::Optimizer::CONSTANT) return peak;

  const bool cosine = settings.schedule() == config::Optimizer::COSINE;
  const auto end = static_cast<double>(settings.schedule_steps());
  const double start = cosine ? warm : std::max(warm, end * (1 - settings.decay_share()));
  const double progress = now >= end ? 1 : std::max(0.0, (now - start) / (end - start));
  const double height = cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  // Lowering only the peak must not make the schedule rise.
  return std::lerp(std::min(settings.min_learning_rate(), peak), peak, height);
}

double learning_rate_at(const config::Run& run, int64_t step) {
  if (run.train().stages().empty()) return learning_rate_at(run.optimizer(), step);
  const StagePosition position = stage_at(run, step);
  const config::Stage& stage = run.train().stages(position.index);
  config::Optimizer settings = run.optimizer();
  settings.set_schedule_steps(stage.steps());
  if (stage.has_warmup_steps()) settings.set_warmup_steps(stage.warmup_steps());
  if (stage.has_learning_rate()) {
    const double peak = settings.learning_rate();
    settings.set_min_learning_rate(
        peak == 0 ? 0 : stage.learning_rate() * settings.min_learning_rate() / peak);
    settings.set_learning_rate(stage.learning_rate());
  }
  if (stage.has_min_learning_rate()) settings.set_min_learning_rate(stage.min_learning_rate());
  return learning_rate_at(settings, position.step);
}

}  // namespace moiety
