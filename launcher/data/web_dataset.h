#pragma once

#include "launcher/data/data_file.h"
#include "launcher/data/row_file.h"

namespace moiety {

// A tar file in which neighbours with the same name up to its first dot make one row.
std::unique_ptr<RowFile> open_web_dataset(DataFile file, RowFields fields);

}  // namespace moiety
