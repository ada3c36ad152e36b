#pragma once

#include "tests/support/op_case.h"

namespace moiety::test {

using Vars = std::vector<Var>;

// The table of op cases, in three parts. Sizes are odd on purpose, and each op has an empty case.
std::vector<OpCase> dense_op_cases();
std::vector<OpCase> attention_op_cases();
std::vector<OpCase> expert_op_cases();

// Cases that a GPU's libraries take, for comparing with the CPU. Full sizes span many of their
// tiles.
std::vector<OpCase> fused_attention_cases(bool full_size);
std::vector<OpCase> grouped_gemm_cases(bool full_size);

}  // namespace moiety::test
