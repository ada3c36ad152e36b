#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/portable.h"

namespace moiety {

// Text trains as its bytes, with this token after each document.
inline constexpr int32_t kEndOfDocument = 256;
inline constexpr int32_t kByteVocabulary = 257;

// A file as one run of token ids. Several threads may read it at once.
class TokenSource {
 public:
  explicit TokenSource(std::string name) : name_(std::move(name)) {}
  virtual ~TokenSource() = default;

  const std::string& name() const { return name_; }
  virtual int64_t size() const = 0;
  virtual bool is_text() const { return false; }

  // The ids as they are stored.
  virtual void fetch(int64_t first, std::span<int64_t> ids) const = 0;
  // Refuses an id outside the vocabulary, naming the file, offset and id.
  void read(int64_t first, std::span<int32_t> tokens, int32_t vocabulary) const {
    std::vector<int64_t> ids(tokens.size());
    fetch(first, ids);
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] < 0 || ids[i] >= vocabulary) {
        refuse(name_, ": the token at offset ", first + i, " has id ", ids[i],
               ", outside the model's vocabulary of ", vocabulary);
      }
      tokens[i] = static_cast<int32_t>(ids[i]);
    }
  }

  // Whether the format says where documents begin.
  virtual bool has_documents() const { return false; }
  // Why the document boundaries cannot be trusted; empty if they can.
  virtual std::string fault_of_documents() const { return ""; }
  // Those of the offsets at which a document begins, in order.
  virtual std::vector<int64_t> document_starts(Range /*offsets*/) const { return {}; }

 private:
  std::string name_;
};

}  // namespace moiety
