#pragma once

#include <string_view>

#include "tests/standin/ptx/kernel.h"

namespace moiety::standin::ptx {

// `text` starts at the bracket that opens an entry's parameters, and may go on past its end.
Kernel parse_kernel(std::string_view text, const std::vector<std::string_view>& shared_arrays = {});

}  // namespace moiety::standin::ptx
