#pragma once

#include "launcher/data/json_row.h"
#include "model/config/architecture.pb.h"

namespace moiety {

// The decoder's rows for this row of data, less those of its media.
int64_t text_inputs_of(const JsonRow& row);

// One sequence, in which each item takes the place of its mark. Their rows count from 0.
Batch example_of(const JsonRow& row, std::vector<MediaItem> items, const config::Model& model);

}  // namespace moiety
