#include "tests/runtime/ops/op_cases.h"

namespace moiety::test {
namespace {

const bool kRegistered =
    register_op_cases(dense_op_cases()) && register_op_cases(attention_op_cases()) &&
    register_op_cases(expert_op_cases()) && register_op_cases(lora_op_cases()) &&
    register_op_cases(recurrence_op_cases()) && register_op_cases(sparse_op_cases());

}  // namespace
}  // namespace moiety::test
