#include "launcher/generate/conversation.h"

#include <algorithm>

#include "launcher/data/json_row.h"
#include "launcher/generate/prompts.h"
#include "runtime/base/random.h"

namespace moiety {
namespace {

// All ranks learn whether the leading one has more tokens to feed.
bool is_finished(const World& world, bool here) {
  return world.minimum(here ? 1 : 0, "chatting") == 1;
}

// Decodes tokens as they come. One may end within a character, which then waits for the next.
class TextStream {
 public:
  TextStream(Transcript& transcript, const Conversation::Stream& stream)
      : transcript_(transcript), stream_(stream) {}

  void add(int32_t token) {
    waiting_.push_back(token);
    const std::string text = transcript_.decode(waiting_, last_);
    if (!text.ends_with("\uFFFD")) pass_on(text);
  }

  std::string finish() {
    if (!waiting_.empty()) pass_on(transcript_.decode(waiting_, last_));
    return whole_;
  }

 private:
  void pass_on(const std::string& text) {
    last_ = std::exchange(waiting_, {});
    whole_ += text;
    stream_(text);
  }

  Transcript& transcript_;
  const Conversation::Stream& stream_;
  Tokens last_, waiting_;
  std::string whole_;
};

}  // namespace

Transcript::Transcript(const config::Model& model, std::string variables,
                       std::vector<MediaItem> items)
    : tool_(model.tokenizer()),
      model_(model),
      variables_(std::move(variables)),
      items_(std::move(items)),
      stop_tokens_(model.stop_tokens().begin(), model.stop_tokens().end()) {
  const nlohmann::json reply = tool_.ask({{"chat", messages_}, {"settings", variables_}});
  vocabulary_ = std::min(reply.at("vocabulary").get<int32_t>(), model.vocabulary());
  for (const int32_t token : reply.at("stop_tokens")) stop_tokens_.push_back(token);
}

void Transcript::add(const char* role, const std::string& text) {
  messages_.push_back({{"role", role}, {"content", text}});
}

void Transcript::restart() {
  const bool has_system = !messages_.empty() && messages_[0]["role"] == "system";
  messages_.erase(messages_.begin() + (has_system ? 1 : 0), messages_.end());
}

Tokens Transcript::prompt_for(const std::string& question) {
  nlohmann::json messages = messages_;
  messages.push_back({{"role", "user"}, {"content", question}});
  std::vector<std::string_view> attached(items_.size());
  std::ranges::transform(items_, attached.begin(), [](const MediaItem& item) {
    return std::ranges::find(kMediaNames, item.modality, &MediaNames::modality)->placeholder;
  });
  const nlohmann::json reply =
      tool_.ask({{"chat", messages}, {"settings", variables_}, {"attached", attached}});
  if (reply.at("ids").empty()) refuse("the chat template makes no tokens of the conversation");
  Tokens ids = tokens_of(reply.at("ids"), "ids", {.examples = true});
  if (std::ranges::count_if(ids, is_mark) != std::ssize(items_))
    refuse("the moiety-tokenize on the PATH is too old for --image and --audio. Install it again");
  if (const int32_t largest = std::ranges::max(ids); largest >= vocabulary_) {
    refuse("the conversation has the id ", largest, ", outside the model's vocabulary of ",
           vocabulary_);
  }
  return ids;
}

Prompt Transcript::with_items(const Tokens& ids) const {
  Batch batch = prompt_with_items(ids, items_, model_);
  return {std::move(batch.tokens), std::move(batch.media)};
}

std::string Transcript::decode(const Tokens& tokens, const Tokens& before) {
  using Lists = std::vector<Tokens>;
  return tool_.ask({{"decode", Lists{tokens}}, {"after", Lists{before}}}).at("texts").at(0);
}

Conversation::Conversation(LocalModel& model, Transcript& transcript, ChatSettings settings,
                           int64_t context, uint64_t seed)
    : model_(model),
      transcript_(transcript),
      settings_(std::move(settings)),
      cache_(1, context),
      seed_(seed) {
  if (!settings_.draws) settings_.sampling.temperature = 0;
}

ChatAnswer Conversation::answer(const std::string& question, const Stream& stream) {
  ChatAnswer answer;
  Tokens tokens = answer.prompt = transcript_.prompt_for(question);
  const int64_t rows = std::ssize(transcript_.with_items(tokens).tokens);
  if (rows >= cache_.capacity) {
    refuse("the context is full: the conversation has ", rows, " tokens, and --context is ",
           cache_.capacity, ". /new starts another");
  }
  extra_rows_ = rows - std::ssize(tokens);
  answer.cached = cut_cache_back(tokens);
  TextStream text(transcript_, stream);
  while (answer.end == ChatAnswer::End::kStopToken) {
    const int32_t token = next_token(tokens);
    if (std::ranges::count(transcript_.stop_tokens(), token) > 0) break;
    tokens.push_back(token);
    answer.tokens.push_back(token);
    text.add(token);
    if (std::ssize(tokens) + extra_rows_ == cache_.capacity) answer.end = ChatAnswer::End::kContext;
    if (std::ssize(answer.tokens) == settings_.max_tokens) answer.end = ChatAnswer::End::kMaxTokens;
  }
  answer.text = text.finish();
  transcript_.add("user", question);
  transcript_.add("assistant", answer.text);
  return answer;
}

// A template may render earlier turns anew. The last token is always fed, for its logits.
int64_t Conversation::cut_cache_back(const Tokens& tokens) {
  const auto shared = std::ranges::mismatch(cached_, tokens).in1 - cached_.begin();
  const int64_t kept = smaller(shared, std::ssize(tokens) - 1);
  // Neither a recurrent state nor the features of cross-attention can be taken back.
  if ((!cache_.states.empty() && kept < std::ssize(cached_)) ||
      std::any_of(tokens.begin() + kept, tokens.end(), is_mark)) {
    cache_ = KvCache(1, cache_.capacity);
    cached_.clear();
  } else {
    cached_.resize(kept);
  }
  return std::ssize(cached_);
}

int32_t Conversation::next_token(const Tokens& tokens) {
  is_finished(model_.world(), false);
  cache_.lengths[0] = cached_.empty() ? 0 : std::ssize(cached_) + extra_rows_;
  const Prompt unread = cached_.empty()
                            ? transcript_.with_items(tokens)
                            : Prompt{{tokens.begin() + std::ssize(cached_), tokens.end()}};
  std::vector<float> logits = model_.next_logits({unread}, cache_).to_host<float>();
  cached_ = tokens;
  logits.resize(transcript_.vocabulary());
  penalize_repeats(logits, tokens, settings_.repetition_penalty);
  return sample_token(logits, settings_.sampling, random_fraction(random_bits(seed_, 0), draws_++));
}

void Conversation::finish() const { is_finished(model_.world(), true); }

void serve_conversation(LocalModel& model) {
  KvCache cache(0, 1);
  while (!is_finished(model.world(), true)) model.next_logits({}, cache).to_host<float>();
}

}  // namespace moiety
