// What a run's tokenizer decides about its model.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/config/config.pb.h"

namespace moiety {

// Completes `model.stop_tokens` with the tokens that end the training data and with the tokenizer's
// own. The first is the one that an export's tokenizer gets as its `eos_token`.
void gather_end_tokens(config::Run& run, bool were_given);

// llama.cpp reads the plain defaults' family only with a SentencePiece tokenizer. With a byte-level
// one, a spelled-out model gets other defaults if they make its export right everywhere. One that
// goes on from the weights of `earlier` gets them if that had them.
void choose_exportable_defaults(config::Model& model, const std::optional<config::Model>& earlier,
                                std::vector<std::string>& notices);

}  // namespace moiety
