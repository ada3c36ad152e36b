#pragma once

#include "launcher/data/json_row.h"
#include "model/config/architecture.pb.h"

namespace moiety {

// How many of the decoder's input tokens are this row's text, and not its media.
int64_t text_inputs_of(const JsonRow& row);

// One sequence, in which each item takes the place of its mark. Their rows count from 0.
Batch example_of(const JsonRow& row, std::vector<MediaItem> items, const config::Model& model);

}  // namespace moiety
