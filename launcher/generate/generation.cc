#include "launcher/generate/generation.h"

#include <algorithm>

#include "runtime/core/random.h"

namespace moiety {

std::vector<Tokens> generate(LocalModel& model, const std::vector<Tokens>& prompts,
                             const GenerationOptions& options) {
  const World& world = model.world();
  std::vector<Tokens> unread = world.leads() ? prompts : std::vector<Tokens>();
  std::vector<Tokens> results(unread.size());
  int64_t longest = 0;
  for (const Tokens& prompt : unread) longest = larger(longest, std::ssize(prompt));
  KvCache cache = model.decoder.make_cache(std::ssize(unread), longest + options.max_tokens);

  for (int64_t step = 0; step < options.max_tokens; ++step) {
    const bool finished = std::ranges::all_of(unread, &Tokens::empty);
    if (world.minimum(finished ? 1 : 0, "generating") == 1) break;
    const Tensor scores = model.decoder.next_logits(unread, cache);
    const std::vector<float> logits = scores.to_host<float>();
    model.communicator.take_time();
    int64_t row = 0;
    for (size_t sequence = 0; sequence < unread.size(); ++sequence) {
      if (unread[sequence].empty()) continue;
      const int32_t token = sample_token(
          std::span(logits).subspan(row++ * scores.width(), options.vocabulary), options.sampling,
          random_fraction(random_bits(options.seed, sequence), step));
      unread[sequence].clear();
      if (std::ranges::count(options.stop_tokens, token) > 0) continue;
      unread[sequence].push_back(token);
      results[sequence].push_back(token);
    }
  }
  return results;
}

}  // namespace moiety
