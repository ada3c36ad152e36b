#include "launcher/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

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

}  // namespace moiety
