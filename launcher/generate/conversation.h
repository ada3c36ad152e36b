#pragma once

#include <functional>

#include "launcher/generate/chat_settings.h"
#include "launcher/generate/generation.h"
#include "launcher/tokenizer/tokenize_tool.h"

namespace moiety {

// A model's chat template and tokenizer, with the messages so far and the items that they are
// about.
class Transcript {
 public:
  // `variables` are the text of a JSON object, whose keys thus reach the template in their order.
  // Refuses a model that has no template.
  Transcript(const config::Model& model, std::string variables, std::vector<MediaItem> items);

  const Tokens& stop_tokens() const { return stop_tokens_; }
  // The ids below this can be decoded.
  int32_t vocabulary() const { return vocabulary_; }

  void add(const char* role, const std::string& text);
  // Keeps only a system prompt.
  void restart();
  // The ids of the messages, then the question, then the generation prompt. Each item has a mark.
  Tokens prompt_for(const std::string& question);
  // Those ids as the model reads them, with an item's rows in place of its mark.
  Prompt with_items(const Tokens& ids) const;
  // The text that `tokens` add to those before them.
  std::string decode(const Tokens& tokens, const Tokens& before);

 private:
  TokenizeTool tool_;
  config::Model model_;
  std::string variables_;
  std::vector<MediaItem> items_;
  nlohmann::json messages_ = nlohmann::json::array();
  Tokens stop_tokens_;
  int32_t vocabulary_ = 0;
};

struct ChatAnswer {
  enum class End : uint8_t { kStopToken, kMaxTokens, kContext };

  Tokens prompt;
  int64_t cached = 0;  // of the prompt's tokens, those that were not computed again
  Tokens tokens;
  std::string text;
  End end = End::kStopToken;
};

// Lives on the leading rank, while the others are in `serve_conversation`.
class Conversation {
 public:
  using Stream = std::function<void(const std::string& whole_characters)>;

  Conversation(LocalModel& model, Transcript& transcript, ChatSettings settings, int64_t context,
               uint64_t seed);

  // A refusal leaves the transcript as it was.
  ChatAnswer answer(const std::string& question, const Stream& stream);
  // Lets the other ranks go on.
  void finish() const;

 private:
  // Keeps what the cache shares with the tokens, and says how many that is.
  int64_t cut_cache_back(const Tokens& tokens);
  // Feeds those of the tokens that the cache lacks, and draws the next.
  int32_t next_token(const Tokens& tokens);

  LocalModel& model_;
  Transcript& transcript_;
  ChatSettings settings_;
  KvCache cache_;
  Tokens cached_;
  int64_t extra_rows_ = 0;  // that items take in the cache, beyond one for each mark
  uint64_t seed_;
  uint64_t draws_ = 0;
};

// Runs this rank's experts until the leading rank's conversation is finished.
void serve_conversation(LocalModel& model);

}  // namespace moiety
