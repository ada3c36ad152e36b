// llama.cpp's converter reads a tokenizer with byte fallback rightly only from a tokenizer.model.
#pragma once

#include "launcher/tokenizer/vocabulary.h"

namespace moiety {

// The contents of that file for a BPE tokenizer in SentencePiece's style, or for text as bytes.
std::string sentencepiece_file(const Vocabulary& vocabulary);
std::string sentencepiece_file_of_bytes();

}  // namespace moiety
