#include "launcher/doctor/known_answers.h"

#include <cmath>
#include <future>

#include "launcher/doctor/table.h"
#include "launcher/job/resources.h"
#include "runtime/cpu/device.h"

namespace moiety {
namespace {

void sgemm_by_loops(const Gemm& product) {
  const Matrix& a = product.a.matrix;
  const Matrix& b = product.b.matrix;
  const int64_t a_step = product.a.transposed ? a.stride : 1;
  const int64_t b_step = product.b.transposed ? 1 : b.stride;
  for (int64_t row = 0; row < product.m; ++row) {
    const float* left = product.a.transposed ? a.fp32_row(0) + row : a.fp32_row(row);
    float* out = product.c.matrix.fp32_row(row);
    for (int64_t column = 0; column < product.n; ++column) {
      const float* right = product.b.transposed ? b.fp32_row(column) : b.fp32_row(0) + column;
      float sum = product.accumulate ? out[column] : 0;
      for (int64_t i = 0; i < product.k; ++i) sum += left[i * a_step] * right[i * b_step];
      out[column] = sum;
    }
  }
}

std::vector<Answer> host_answers(const TrialSizes& sizes, Coverage coverage) {
  cpu::CpuDevice host({.kernels = cpu::supported_kernel_tables().back(), .sgemm = sgemm_by_loops});
  return run_kernel_trials(host, DType::kF32, sizes, coverage);
}

std::optional<std::string> first_difference(const Answer& given, const Answer& known,
                                            DType precision) {
  // Relative to the largest value. bf16 keeps 8 bits, and a trial rounds a few times in a row.
  const float tolerance = precision == DType::kBF16 ? 0x1p-5F : 1e-4F;
  float largest = 0;
  for (const float value : known.values) largest = std::fmax(largest, std::abs(value));
  for (size_t i = 0; i < known.values.size(); ++i) {
    if (std::abs(given.values.at(i) - known.values[i]) <= tolerance * largest) continue;
    return concat(precision_name(precision), " ", known.name, " has ", given.values[i], " at ", i,
                  ", not ", known.values[i]);
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> wrong_answers(Device& device, const std::vector<DType>& precisions,
                                       Coverage coverage) {
  const TrialSizes sizes = trial_sizes_for(device);
  // The host works while a GPU's libraries load.
  const auto known = std::async(std::launch::async, host_answers, sizes, coverage).share();
  std::vector<std::string> wrong;
  for (const DType precision : precisions) {
    const std::vector<Answer> given = run_kernel_trials(device, precision, sizes, coverage);
    for (size_t i = 0; i < given.size(); ++i) {
      const auto difference = first_difference(given[i], known.get()[i], precision);
      if (difference) wrong.push_back(*difference);
    }
  }
  return wrong;
}

void require_right_answers(const World& world, Device& device, DType precision) {
  world.together("testing the kernels", [&] {
    const std::vector<std::string> wrong = wrong_answers(device, {precision}, Coverage::kStartUp);
    if (wrong.empty()) return;
    fail("rank ", world.rank(), " on ", host_name(), ", ", device.description(),
         ", computes wrong answers. ", wrong.front(), ". moiety doctor lists them all");
  });
}

}  // namespace moiety
