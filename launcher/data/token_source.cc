#include "launcher/data/token_source.h"

#include "runtime/base/error.h"

namespace moiety {

void TokenSource::read(int64_t first, std::span<int32_t> tokens, int32_t vocabulary) const {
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

}  // namespace moiety
