// The host code of Hopper's grouped GEMM runs as it is. Its kernel, whose tensor-core instructions
// the interpreter lacks, is replaced by a product for each tile that it would take.
#ifdef MOIETY_WITH_HOPPER_GEMM

#include "runtime/cuda/hopper_gemm.h"

#include <cblas.h>

#include <vector>

#include "runtime/cuda/hopper/tiles.h"
#include "runtime/cuda/lane_team.h"
#include "runtime/kernels/gating.h"
#include "tests/standin/core/findings.h"
#include "tests/standin/core/memory.h"
#include "tests/standin/core/queues.h"
#include "tests/standin/core/settings.h"
#include "tests/standin/core/traffic.h"
#include "tests/standin/libraries/usage.h"

namespace moiety::standin {
namespace {

using Pass = SwiGluEpilogue::Pass;

template <class T>
T* touched(const void* start, int64_t count, Access access) {
  return reinterpret_cast<T*>(touch(start, count * static_cast<int64_t>(sizeof(T)), access));
}

template <class T>
T value_at(const T* address) {
  return *touched<T>(address, 1, Access::kRead);
}

// A window on an operand as it is stored, in fp32.
std::vector<float> read_window(const Operand& operand, Range rows, Range columns) {
  std::vector<float> values;
  values.reserve(rows.size() * columns.size());
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t stored =
        operand.order == nullptr ? row : value_at(operand.order + row) / operand.top_k;
    const auto* from = touched<BFloat16>(operand.matrix.from(stored, columns.begin).data,
                                         columns.size(), Access::kRead);
    for (int64_t i = 0; i < columns.size(); ++i) values.push_back(to_float(from[i]));
  }
  return values;
}

void write_row(const Matrix& matrix, int64_t row, Range columns, const auto& value) {
  auto* to =
      touched<BFloat16>(matrix.from(row, columns.begin).data, columns.size(), Access::kWrite);
  for (int64_t i = 0; i < columns.size(); ++i) to[i] = from_float<BFloat16>(value(i));
}

std::vector<float> read_row(const Matrix& matrix, int64_t row, Range columns) {
  return read_window(plain(matrix), {row, row + 1}, columns);
}

Range shifted(Range range, int64_t by) { return {range.begin + by, range.end + by}; }

// The sums of one tile, row by row. Where an axis is the block's rows, it counts from the first.
std::vector<float> sums_of(const Gemm& whole, Range m, Range n, Range k) {
  const bool ta = whole.a.transposed;
  const bool tb = whole.b.transposed;
  const std::vector<float> a = ta ? read_window(whole.a, k, m) : read_window(whole.a, m, k);
  const std::vector<float> b = tb ? read_window(whole.b, n, k) : read_window(whole.b, k, n);
  const auto size = [](Range range) { return static_cast<int>(range.size()); };
  std::vector<float> sums(m.size() * n.size());
  count_done({.flops = static_cast<double>(2 * m.size() * n.size() * k.size())});
  openblas_set_num_threads(1);
  cblas_sgemm(CblasRowMajor, ta ? CblasTrans : CblasNoTrans, tb ? CblasTrans : CblasNoTrans,
              size(m), size(n), size(k), 1, a.data(), size(ta ? m : k), b.data(), size(tb ? k : n),
              0, sums.data(), size(n));
  return sums;
}

std::vector<float> rounded_sums_of(const Gemm& whole, Range m, Range n) {
  std::vector<float> sums = sums_of(whole, m, n, {0, whole.k});
  for (float& sum : sums) sum = to_float(from_float<BFloat16>(sum));
  return sums;
}

float gate_of(const SwiGluEpilogue& swiglu, int64_t row) {
  return swiglu.gates == nullptr ? 1 : value_at(swiglu.gates + value_at(swiglu.order + row));
}

void add_gradient_tile(const Gemm& whole, Range m, Range n, Range rows) {
  const std::vector<float> sums = sums_of(whole, m, n, rows);
  for (int64_t row = 0; row < m.size(); ++row) {
    const void* start = whole.c.matrix.from(m.begin + row, n.begin).data;
    touched<float>(start, n.size(), Access::kRead);
    auto* to = touched<float>(start, n.size(), Access::kWrite);
    for (int64_t i = 0; i < n.size(); ++i) to[i] += sums[row * n.size() + i];
  }
}

void store_tile(const Gemm& whole, Range m, Range n) {
  const std::vector<float> sums = rounded_sums_of(whole, m, n);
  for (int64_t row = m.begin; row < m.end; ++row) {
    const float* own = &sums[(row - m.begin) * n.size()];
    const std::vector<float> earlier =
        whole.accumulate ? read_row(whole.c.matrix, row, n) : std::vector<float>(n.size());
    write_row(whole.c.matrix, row, n, [&](int64_t i) { return own[i] + earlier[i]; });
  }
}

void activate_tile(const Gemm& whole, const SwiGluEpilogue& swiglu, Range m, Range n) {
  const Range of_values = shifted(n, whole.n / 2);
  const std::vector<float> gates = rounded_sums_of(whole, m, n);
  const std::vector<float> values = rounded_sums_of(whole, m, of_values);
  for (int64_t row = m.begin; row < m.end; ++row) {
    const float* gate = &gates[(row - m.begin) * n.size()];
    const float* value = &values[(row - m.begin) * n.size()];
    const float scale = gate_of(swiglu, row);
    write_row(swiglu.activation, row, n, [&](int64_t i) {
      return kernels::swiglu<cuda::Pack<1>>(gate[i], value[i], scale).v[0];
    });
    if (!swiglu.projected.present()) continue;
    write_row(swiglu.projected, row, n, [&](int64_t i) { return gate[i]; });
    write_row(swiglu.projected, row, of_values, [&](int64_t i) { return value[i]; });
  }
}

void go_back_through_tile(const Gemm& whole, const SwiGluEpilogue& swiglu, Range m, Range n) {
  const Range of_values = shifted(n, whole.n);
  const std::vector<float> sums = rounded_sums_of(whole, m, n);
  for (int64_t row = m.begin; row < m.end; ++row) {
    const std::vector<float> gate = read_row(swiglu.projected, row, n);
    const std::vector<float> value = read_row(swiglu.projected, row, of_values);
    const float scale = gate_of(swiglu, row);
    std::vector<kernels::SwiGluGradients<cuda::Pack<1>>> found;
    float dscale = 0;
    for (int64_t i = 0; i < n.size(); ++i) {
      found.push_back(kernels::swiglu_gradients<cuda::Pack<1>>(
          gate[i], value[i], scale, sums[(row - m.begin) * n.size() + i]));
      dscale += found.back().dscale.v[0];
    }
    write_row(swiglu.projected, row, n, [&](int64_t i) { return found[i].dgate.v[0]; });
    write_row(swiglu.projected, row, of_values, [&](int64_t i) { return found[i].dvalue.v[0]; });
    write_row(swiglu.activation, row, n, [&](int64_t i) { return found[i].out.v[0]; });
    if (!swiglu.dgate_parts.present()) continue;
    const int64_t part = n.begin / SwiGluEpilogue::kColumnsInPart;
    *touched<float>(swiglu.dgate_parts.fp32_row(row) + part, 1, Access::kWrite) = dscale;
  }
}

void compute_tile(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                  const cuda::hopper::Tile& tile) {
  using cuda::hopper::kTileM;
  using cuda::hopper::kTileN;
  Gemm whole = product.whole;
  const Range m = shifted({0, tile.height}, int64_t{tile.m} * kTileM);
  const auto columns = [&](int64_t width, int64_t most) {
    return Range{tile.n * width, smaller((tile.n + 1) * width, most)};
  };
  if (whole.a.transposed) {
    whole.c.matrix = whole.c.matrix.from(0, tile.group * whole.m * whole.n);
    add_gradient_tile(whole, m, columns(kTileN, whole.n), shifted({0, tile.rows}, tile.first_row));
    return;
  }
  whole.b.matrix = whole.b.matrix.from(0, tile.group * whole.n * whole.k);
  const Range rows = shifted(m, tile.first_row);
  if (swiglu.pass == Pass::kForward) {
    activate_tile(whole, swiglu, rows, columns(kTileN / 2, whole.n / 2));
  } else if (swiglu.pass == Pass::kBackward) {
    go_back_through_tile(whole, swiglu, rows, columns(kTileN, whole.n));
  } else {
    store_tile(whole, rows, columns(kTileN, whole.n));
  }
}

// Each tile counts as a block of its own, so that one which is taken twice shows as a race.
void compute_tiles(const GroupedGemm& product, const SwiGluEpilogue& swiglu, int blocks) {
  const Gemm& whole = product.whole;
  const auto count = static_cast<int>(product.groups.end);
  const cuda::hopper::Groups groups = cuda::hopper::groups_of(
      whole, touched<int32_t>(product.starts, count + 1, Access::kRead), count, product.first_row);
  for (int block = 0; block < blocks; ++block) {
    cuda::hopper::Tile tile{};
    for (cuda::hopper::TileWalk walk(block, blocks); walk.next(groups, tile);) {
      execution.begin_block();
      if (tile.height > 0) compute_tile(product, swiglu, tile);
    }
  }
}

}  // namespace

// The linker's --wrap sends the program's calls here.
void real_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu, int multiprocessors,
                      cudaStream_t stream) asm("__real_" MOIETY_HOPPER_GEMM_SYMBOL);
void wrapped_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                         int multiprocessors,
                         cudaStream_t stream) asm("__wrap_" MOIETY_HOPPER_GEMM_SYMBOL);

void wrapped_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                         int multiprocessors, cudaStream_t stream) {
  if (settings().capability != 90) report("Hopper's grouped GEMM is only for sm_90");
  gemm_usage().grouped_kernels.insert("Hopper");
  real_hopper_gemm(product, swiglu, multiprocessors, stream);
  enqueue(stream, "Hopper's grouped GEMM",
          [=] { compute_tiles(product, swiglu, cuda::hopper::blocks_on(multiprocessors)); });
}

}  // namespace moiety::standin

#endif
