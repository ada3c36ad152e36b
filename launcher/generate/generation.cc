#include "launcher/generate/generation.h"

#include <algorithm>
#include <cmath>

#include "launcher/losses/pairs.h"
#include "runtime/base/random.h"

namespace moiety {

std::vector<Tokens> generate(LocalModel& model, const std::vector<Batch>& prompts,
                             const GenerationOptions& options) {
  const World& world = model.world();
  std::vector<Prompt> unread;
  for (const Batch& prompt : prompts) unread.push_back({prompt.tokens, prompt.media});
  std::vector<Tokens> results(unread.size());
  int64_t longest = 0;
  for (const Prompt& prompt : unread) longest = larger(longest, std::ssize(prompt.tokens));
  KvCache cache(std::ssize(unread), longest + options.max_tokens);

  for (int64_t step = 0; step < options.max_tokens; ++step) {
    const bool finished =
        std::ranges::all_of(unread, [](const Prompt& rest) { return rest.tokens.empty(); });
    if (world.minimum(finished ? 1 : 0, "generating") == 1) break;
    const Tensor scores = model.next_logits(unread, cache);
    const std::vector<float> logits = scores.to_host<float>();

    int64_t row = 0;
    for (size_t sequence = 0; sequence < unread.size(); ++sequence) {
      if (unread[sequence].tokens.empty()) continue;
      const int32_t token = sample_token(
          std::span(logits).subspan(row++ * scores.width(), options.vocabulary), options.sampling,
          random_fraction(random_bits(options.seed, sequence), step));
      unread[sequence] = {};
      if (std::ranges::count(options.stop_tokens, token) > 0) continue;
      unread[sequence].tokens.push_back(token);
      results[sequence].push_back(token);
    }
  }
  return results;
}

std::vector<HeadAnswer> ask_heads(LocalModel& model, const std::vector<Batch>& prompts) {
  Batch batch;
  for (const Batch& prompt : prompts) batch.extend(prompt);
  const Tensor states = model.states(batch);
  if (prompts.empty()) return {};
  const auto predicted = model.decoder.head().tasks().predict(states, batch);
  std::vector<HeadAnswer> answers(prompts.size());
  for (size_t index = 0; index < answers.size(); ++index) {
    const auto own = [&](const std::vector<float>& all) {
      const size_t width = all.size() / answers.size();
      return std::span(all).subspan(index * width, width);
    };
    const auto logits = own(predicted.logits);
    const double normalizer = logits.empty() ? 0 : log_sum_exp(logits);
    for (const float logit : logits) {
      answers[index].probabilities.push_back(std::exp(logit - normalizer));
    }
    std::ranges::copy(own(predicted.actions), std::back_inserter(answers[index].action));
  }
  return answers;
}

}  // namespace moiety
