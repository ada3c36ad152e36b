#include "launcher/data/token_source.h"

#include "launcher/data/npy.h"
#include "launcher/data/text.h"
#include "runtime/core/error.h"

namespace moiety {

void TokenSource::read(int64_t first, std::span<int32_t> tokens, int32_t vocabulary) const {
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    const int64_t id = id_at(first + i);
    if (id < 0 || id >= vocabulary) {
      refuse(path_.string(), ": the token at offset ", first + i, " has id ", id,
             ", outside the model's vocabulary of ", vocabulary);
    }
    tokens[i] = static_cast<int32_t>(id);
  }
}

std::unique_ptr<TokenSource> open_token_source(const std::filesystem::path& path) {
  auto file = std::make_unique<MappedFile>(path);
  if (file->bytes().empty()) refuse(path.string(), " is empty");
  if (path.extension() == ".npy" || file->bytes().starts_with(kNpyMagic)) {
    return open_npy(std::move(file));
  }
  return open_text(std::move(file));
}

}  // namespace moiety
