#pragma once

#include <optional>

#include "tests/support/op_case.h"

namespace moiety::test {

using Vars = std::vector<Var>;

// The table of op cases, in parts. Sizes are odd on purpose, and each op has an empty case.
std::vector<OpCase> dense_op_cases();
std::vector<OpCase> attention_op_cases();
std::vector<OpCase> expert_op_cases();
std::vector<OpCase> lora_op_cases();
std::vector<OpCase> recurrence_op_cases();
std::vector<OpCase> sparse_op_cases();

// The same op with a LoRA adapter on one of its weights, or on some rows of that.
OpCase with_adapter(OpCase op, size_t weight, int64_t rank, std::optional<Range> some_rows = {});
// The same op with a frozen weight in that one's place, held in bf16 or in MXFP4.
OpCase with_frozen(OpCase op, size_t weight, Quantization kind);

// Cases that a GPU's libraries take, for comparing with the CPU. Full sizes span many of their
// tiles.
std::vector<OpCase> fused_attention_cases(bool full_size);
// One that must not take the grouped GEMM has "ungrouped" in its name.
std::vector<OpCase> grouped_gemm_cases(bool full_size);

}  // namespace moiety::test
