#include "launcher/plan/probes.h"

#include <algorithm>

namespace moiety {

double seconds_of(Stream& stream, Timing timing, const std::function<void()>& queue_work) {
  std::vector<double> seconds;
  for (int round = 0; round < timing.rounds; ++round) {
    const EventPtr start = stream.record();
    queue_work();
    const EventPtr end = stream.record();
    end->synchronize();
    seconds.push_back(end->seconds_since(*start));
  }
  std::ranges::sort(seconds);
  return seconds.at(static_cast<size_t>(timing.place * timing.rounds));
}

double gemm_flops(const Tensor& a, const Tensor& b, Timing timing) {
  const Tensor c = a.like({a.rows(), b.rows()});
  Stream& stream = a.device().compute();
  const double seconds = seconds_of(stream, timing, [&] {
    stream.gemm({a.rows(), b.rows(), a.width(), plain(a.matrix()), transposed(b.matrix()),
                 plain(c.matrix())});
  });
  return static_cast<double>(2 * c.size() * a.width()) / seconds;
}

}  // namespace moiety
