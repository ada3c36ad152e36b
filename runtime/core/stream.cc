#include "runtime/core/stream.h"

#include <string_view>

#include "runtime/base/error.h"
#include "runtime/kernels/groups.h"

namespace moiety {
namespace {

// The compiler spells out a function's template arguments in its name.
template <class Kernel>
std::string name_of_kernel() {
  constexpr std::string_view kScope = "kernels::";
  std::string_view text = __PRETTY_FUNCTION__;
  text.remove_prefix(text.find(kScope) + kScope.size());
  return std::string(text.substr(0, text.find_first_of(";]")));
}

template <class... Kernels>
const char* kernel_name(kernels::TypeList<Kernels...> /*list*/, size_t index) {
  static const std::array kNames{name_of_kernel<Kernels>()...};
  return kNames.at(index).c_str();
}

// False if there is nothing to compute.
bool check_gemm(const Gemm& product) {
  if (product.m == 0 || product.n == 0 || product.batch == 0) return false;
  const DType input = product.a.matrix.dtype;
  const DType output = product.c.matrix.dtype;
  require((input == product.b.matrix.dtype || input == DType::kF32) &&
              (output == input || output == DType::kF32),
          "gemm: the operands' types do not agree");
  require(product.k > 0 || product.accumulate, "gemm: an empty sum can only be accumulated");
  return product.k > 0;
}

bool check_grouped_gemm(const GroupedGemm& product) {
  const Gemm& whole = product.whole;
  if (!check_gemm(whole) || product.groups.size() == 0) return false;
  require(whole.a.matrix.dtype == DType::kBF16 && rows_are_aligned(whole.a.matrix) &&
              rows_are_aligned(whole.b.matrix) && rows_are_aligned(whole.c.matrix),
          "grouped gemm: needs bf16 rows that are aligned to 16 bytes");
  return true;
}

void multiply_listed(Executor& executor, const Gemm& whole, const GroupTable& table) {
  for (int64_t group = 0; group < table.groups; ++group) {
    const auto listed = [&](GroupTable::Side side, const Operand& operand) {
      return Operand{
          {table.pointers(side)[group], table.strides(side)[group], operand.matrix.dtype},
          operand.transposed};
    };
    const auto [m, n, k] = table.sizes()[group];
    executor.gemm({m, n, k, listed(GroupTable::kA, whole.a), listed(GroupTable::kB, whole.b),
                   listed(GroupTable::kC, whole.c), whole.accumulate});
  }
}

}  // namespace

Interval::Interval(Executor& executor, const char* name) : executor_(executor) {
  for (IntervalListener* listener : executor.listeners_) listener->open(name);
}

Interval::Interval(Executor& executor, const char* name, const DeclaredWork& work)
    : Interval(executor, name) {
  executor.declare(work);
}

Interval::~Interval() {
  for (IntervalListener* listener : executor_.listeners_) listener->close();
}

void Executor::submit(const Launch& launch) {
  const Interval named = launching(kernel_name(kernels::List{}, launch.kernel));
  if (!listeners_.empty()) declare(work_in(launch));
  run_kernel(launch);
}

void Executor::gemm(const Gemm& product) {
  if (!check_gemm(product)) return;
  const Interval named = launching("GEMM", work_of(product));
  run_gemm(product);
}

void Executor::grouped_gemm(const GroupedGemm& product) {
  std::vector<Gemm> parts;
  for (int64_t group = product.groups.begin; group < product.groups.end; ++group) {
    if (const Gemm part = product.part(group); check_gemm(part)) parts.push_back(part);
  }
  DeclaredWork work = work_of(product);
  work.launches = std::ssize(parts);
  const Interval named = launching("GEMM for each expert", work);
  run_gemms(parts);
}

void Executor::grouped_gemm_on_device(const GroupedGemm& product, void* table) {
  const Gemm& whole = product.whole;
  if (!check_grouped_gemm(product)) return;
  const GroupTable described{table, product.groups.size()};
  launch({described.groups}, kernels::DescribeGroups{product, described});
  const Interval named = launching("grouped GEMM", work_of(product));
  run_group_table(whole, described);
}

void Executor::fused_grouped_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu) {
  if (!check_grouped_gemm(product)) return;
  const bool activates = swiglu.pass != SwiGluEpilogue::Pass::kNone;
  const Interval named =
      launching(activates ? "grouped GEMM with SwiGLU" : "grouped GEMM", work_of(product, swiglu));
  run_fused_gemm(product, swiglu);
}

void Executor::run_fused_gemm(const GroupedGemm& /*product*/, const SwiGluEpilogue& /*swiglu*/) {
  require(false, "this back end has no fused grouped GEMM");
}

void Executor::run_gemms(const std::vector<Gemm>& products) {
  for (const Gemm& product : products) run_gemm(product);
}

void Executor::run_group_table(const Gemm& whole, const GroupTable& table) {
  multiply_listed(*this, whole, table);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): overrides keep both
void Stream::run_tasks(std::vector<int64_t> costs, Task task) {
  for (int64_t index = 0; index < std::ssize(costs); ++index) task(*this, index, 0);
}

void Stream::run_group_table(const Gemm& whole, const GroupTable& table) {
  run_tasks({1}, [=](Executor& executor, int64_t /*index*/, int /*worker*/) {
    multiply_listed(executor, whole, table);
  });
}

}  // namespace moiety
