#pragma once

#include "launcher/data/token_source.h"
#include "runtime/io/file.h"

namespace moiety {

// One document, as its bytes. A byte order mark and CRLF line ends make no difference.
std::unique_ptr<TokenSource> open_text(std::unique_ptr<MappedFile> file);

}  // namespace moiety
